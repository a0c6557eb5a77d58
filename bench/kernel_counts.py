"""Registers, spills and instructions of the triton engine's update, read from its machine code. It needs no GPU.

`python -m bench.kernel_counts` prints the table, and with `--docs FOLDER` rewrites it in engines.md there. The
exit status is 1 if a build is beyond its limits.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from ampstep.engines.plan import Variant
from ampstep.engines.rules import adam
from ampstep.engines.rules.base import Formula
from ampstep.engines.triton import kernels, launches
from ampstep.engines.triton.memory import BLOCK
from ampstep.tensors.tables import BF16, FP16, FP32, NONE, SQUARED8
from bench.report import rewrite, table

CAPABILITIES = (80, 90)
_ADAMW = Formula(adam.RULE, (False,))
STORAGES = {
    "fp32 weights": Variant(_ADAMW, FP32, NONE),
    "fp16 with a master": Variant(_ADAMW, FP16, FP16),
    "bf16 with a master": Variant(_ADAMW, BF16, BF16),
    "32/32": Variant(_ADAMW, BF16, BF16, 32, 32),
    "32/16": Variant(_ADAMW, BF16, BF16, 32, 16),
    "16/16": Variant(_ADAMW, BF16, BF16, 16, 16),
    "24/8": Variant(_ADAMW, BF16, BF16, 24, 8),
    "24/8/8": Variant(_ADAMW, SQUARED8, BF16, 24, 8),
    "24/4/8": Variant(_ADAMW._replace(may_pair=True), SQUARED8, BF16, 24, 4),
}


class Counts(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: float
    """For each element, in the loop over whole blocks."""


def is_within_limits(name, found):
    if name.startswith("24/4"):
        return found.registers <= 96 and not found.spilled_bytes
    if name.startswith("24/8"):
        return found.registers <= 96 and not found.spilled_bytes and found.instructions < 121
    return found.registers <= 64 and not found.spilled_bytes


def compiled_for(capability, build, *arguments):
    """Triton asks its driver what to compile for, and keeps one cache for each device that the driver names."""
    target = GPUTarget("cuda", capability, 32)
    driver = {"get_current_device": lambda: capability, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
    return getattr(kernels, build.kernel).warmup(*arguments, *build.constants, grid=(1,), **build.options)


def _dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def vector_loop(sass):
    """The instructions of one turn of the loop that loads vectors, without the calls for rare roots and quotients."""
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", sass)}
    jumps = {at: int(found[1], 16) for at, text in code.items() if (found := re.search(r"BRA.*0x(\w+)", text))}

    def between(start, end):
        return [at for at in code if start <= at < end]

    def has(pattern, places):
        return any(re.search(pattern, code[at]) for at in places)

    loops = [between(start, end + 1) for end, start in jumps.items() if start < end]
    loop = max((each for each in loops if has(r"LDG\.E\.(64|128)", each)), key=len)
    passed_over = [between(at + 1, jumps[at]) for at in loop if at in jumps]
    rare = {at for places in passed_over if has("CALL", places) and not has("LDG|STG|MUFU", places) for at in places}
    return [code[at] for at in loop if at not in rare]


def counts(variant, capability):
    build = launches.apply(variant)
    cubin = compiled_for(capability, build, torch.int64, torch.int64, 0, torch.float32).asm["cubin"]
    usage = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", _dump(cubin, "-res-usage"))}
    elements = BLOCK.value / (32 * build.warps)
    return Counts(usage["REG"], usage["STACK"] + usage["LOCAL"], len(vector_loop(_dump(cubin, "-sass"))) / elements)


def counts_of_storage(name, capability):
    """With accumulation or DDP the gradient is an fp32 sum, which is another build. This is the worse of the two."""
    variants = {STORAGES[name], STORAGES[name]._replace(gradient_kind=FP32)}
    return Counts(*map(max, zip(*(counts(variant, capability) for variant in variants), strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, help="the folder that has engines.md")
    options = parser.parse_args()
    found = {name: [counts_of_storage(name, capability) for capability in CAPABILITIES] for name in STORAGES}
    rows = [
        [name, *(" / ".join(f"{value:.0f}" for value in column) for column in zip(*by_card, strict=True))]
        for name, by_card in found.items()
    ]
    text = table(["sm_80 / sm_90", "registers", "spilled bytes", "instructions per element"], rows)
    print(text)
    if options.docs is not None:
        rewrite(options.docs / "engines.md", {"kernels": text})
    if beyond := [name for name, by_card in found.items() if not all(is_within_limits(name, each) for each in by_card)]:
        sys.exit(f"Beyond the limits: {', '.join(beyond)}")


if __name__ == "__main__":
    main()
