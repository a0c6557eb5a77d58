"""What the interpreter cannot show: that the kernels compile for real GPUs, and to which instructions."""

import json
from collections import Counter
from itertools import product

import pytest

from ampstep.engines.rules import RULES
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import BF16, FP16, FP32, NONE, SIGNED8, UNSIGNED8
from tests.engines.formulas import FORMULAS
from tests.engines.processes import python

pytest.importorskip("triton")
pytestmark = pytest.mark.full

GRADIENT_AND_WEIGHT = [(FP32, NONE), (FP32, FP16), (FP32, BF16), (FP16, FP16), (BF16, BF16)]

COMPACT = [
    ((FP32, FP32), (BF16, BF16, 32)),
    ((BF16, BF16), (BF16, BF16, 32)),
    ((BF16, BF16), (BF16, BF16, 16)),
    ((SIGNED8, UNSIGNED8), (BF16, BF16, 24)),
    ((SIGNED8, UNSIGNED8), (FP32, NONE, 0)),
]
WIDTHS = {NONE: 0, FP32: 4, FP16: 2, BF16: 2, SIGNED8: 1, UNSIGNED8: 1}


@pytest.fixture(scope="module", params=[80, 90], ids="sm_{}".format)
def compiled(request, tmp_path_factory):
    cache = tmp_path_factory.mktemp("triton")
    program = "tests.engines.compile_for_gpu"
    report = json.loads(python("-m", program, str(request.param), TRITON_INTERPRET=None, TRITON_CACHE_DIR=cache))
    assert all(entry["target"].startswith(f"sm_{request.param}") and entry["cubin_bytes"] for entry in report)
    return report


def accesses(entry, action):
    """How many global loads or stores of each width in bytes."""
    found = Counter()
    for instruction in entry["instructions"]:
        if instruction.startswith(f"{action}.global"):
            *_, vector, element = instruction.split(".")
            found[int(element[1:]) // 8 * (int(vector[1:]) if vector in ("v2", "v4") else 1), vector[0] == "v"] += 1
    return {
        "vector": {w: n for (w, v), n in found.items() if v},
        "scalar": {w: n for (w, v), n in found.items() if not v},
    }


def of(compiled, *kernels):
    entries = [entry for entry in compiled if entry["kernel"] in kernels]
    assert entries
    return entries


def test_every_variant_compiles_and_only_once(compiled):
    expected = [
        *(("measure", *variant) for variant in product((FP32, FP16, BF16), (0, 1))),
        *product(["total"], (0, 1)),
        *product(["decide"], [f"{rule.name}_coefficients" for rule in RULES]),
        *(("merge", *variant) for variant in product(Merge, (FP16, BF16))),
        *(("apply", each.name, *each.kinds(32), *kinds, 0) for each, kinds in product(FORMULAS, GRADIENT_AND_WEIGHT)),
        *(("apply", "adam", *state, NONE, *kinds) for state, kinds in COMPACT),
    ]
    assert sorted((entry["kernel"], *entry["variant"]) for entry in compiled) == sorted(expected)


def test_the_update_moves_every_tensor_in_vectors_and_has_a_scalar_loop_too(compiled):
    for entry in of(compiled, "apply"):
        _, *state, gradient, weight, master_bits = entry["variant"]
        written = [master_bits // 8 - 2 if master_bits else 4, *(WIDTHS[kind] for kind in (weight, *state))]
        written = [width for width in written if width]
        read = [*written, WIDTHS[gradient]]
        if 1 in written:  # Four bytes are one word, not a vector; and the scales are 16-bit scalars.
            assert accesses(entry, "st")["scalar"][4] >= written.count(1), entry["variant"]
            continue
        # A thread takes 4 elements a turn, and 2 in the scalar loop.
        assert accesses(entry, "ld")["vector"] == Counter(4 * width for width in read), entry["variant"]
        assert accesses(entry, "st")["vector"] == Counter(4 * width for width in written), entry["variant"]
        assert accesses(entry, "st")["scalar"] == Counter(2 * written), entry["variant"]
        assert accesses(entry, "ld")["scalar"].get(2, 0) == 2 * read.count(2), entry["variant"]


def test_measuring_and_merging_load_vectors(compiled):
    for entry in of(compiled, "measure"):
        assert accesses(entry, "ld")["vector"] == {16: 2 if entry["variant"][0] == FP32 else 1}
    for entry in of(compiled, "merge"):
        assert accesses(entry, "ld")["vector"] == ({8: 1} if entry["variant"][0] == Merge.COPY else {8: 1, 16: 1})
        assert accesses(entry, "st") == {"vector": {16: 1}, "scalar": {4: 4}}


def test_there_are_no_atomics(compiled):
    assert not [name for entry in compiled for name in entry["instructions"] if name.startswith(("atom.", "red."))]


def test_arithmetic_on_elements_is_neither_fused_nor_approximate_and_rounds_to_nearest(compiled):
    names = {name for entry in of(compiled, "measure", "merge", "apply") for name in entry["instructions"]}
    assert not {name for name in names if {"fma", "approx", "full", "rz", "bf16"} & set(name.split("."))}
    assert not {name for name in names if "ftz" in name}
    assert {"div.rn.f32", "sqrt.rn.f32", "mul.rn.f32", "add.rn.f32", "cvt.rn.f16.f32"} <= names


def test_without_the_interpreter_cpu_tensors_are_refused():
    program = """
        import os, sys, torch, ampstep
        if sys.argv[1] == "late":
            import triton
            os.environ["TRITON_INTERPRET"] = "1"
        try:
            ampstep.OptimizerStep(torch.optim.SGD([torch.zeros(1, requires_grad=True)]), engine="triton")
        except ampstep.UnsupportedError as error:
            print(error)
    """
    assert "the parameters are on the CPU" in python("-c", program, "never", TRITON_INTERPRET=None)
    assert "changed after triton was imported" in python("-c", program, "late", TRITON_INTERPRET=None)
