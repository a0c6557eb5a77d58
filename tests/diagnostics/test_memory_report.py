"""What `print(step)` tells of memory, against arithmetic by hand and against the tensors that are alive."""

import re
from functools import partial

import pytest
import torch
from torch import nn, optim

from ampstep import OptimizerStep
from tests.compact.other_optimizers import NAMES, found, maker
from tests.memory import Alive

SHAPE, COUNT = (256, 128), 4
SIZE = 256 * 128 * COUNT
CODED = 1 + 2 / 128


def matrices(dtype=torch.bfloat16):
    return nn.ParameterList(torch.ones(SHAPE, dtype=dtype) for _ in range(COUNT))


def told(step):
    rows = re.findall(r"^  (\w+) .* ([\d,]+) bytes$", str(step), re.MULTILINE)
    return {name: int(total.replace(",", "")) for name, total in rows}


def feed(step, model):
    return step(sum(p.float().sum() for p in model.parameters() if p.requires_grad) / SIZE)


@pytest.mark.parametrize(
    ("dtype", "kind", "storage", "window", "expected"),
    [
        (torch.float32, optim.AdamW, None, 2, (4, 0, 8, 4)),
        (torch.bfloat16, optim.AdamW, None, 1, (2, 4, 8, 2)),
        (torch.bfloat16, optim.AdamW, None, 2, (2, 4, 8, 4)),
        (torch.bfloat16, optim.AdamW, "32/16/16", 2, (2, 2, 4, 2)),
        (torch.bfloat16, optim.AdamW, "24/8/8", 1, (2, 1, 2 * CODED, CODED)),
        (torch.bfloat16, optim.AdamW, "24/4/8", 2, (2, 1, CODED, CODED)),
        (torch.bfloat16, optim.AdamW, "16/8/8", 2, (2, 0, 2 * CODED, CODED)),
        (torch.float16, optim.AdamW, "24/8/8", 2, (2, 4, 2 * CODED, CODED)),
        (torch.bfloat16, partial(optim.Adam, amsgrad=True), "24/8", 2, (2, 1, 10, 4)),
        (torch.bfloat16, optim.SGD, "24/8/8", 2, (2, 1, 0, CODED)),
        pytest.param(
            torch.bfloat16, lambda each: optim.Muon(each, ns_steps=0), "24/8/8", 2, (2, 1, 2, CODED), id="Muon"
        ),
        (torch.bfloat16, optim.Adafactor, "24/32/8", 2, (2, 1, 4 / 128 + 4 / 256, CODED)),
    ],
)
def test_it_is_right_before_and_after_the_first_update(dtype, kind, storage, window, expected):
    model = matrices(dtype)
    step = OptimizerStep(optimizer := kind(model), model, storage=storage, accumulation_steps=window)
    before = told(step)
    assert not optimizer.state
    assert list(before) == ["weights", "masters", "state", "gradients", "total", "device"]
    # The step counts take 4 bytes for each tensor.
    assert list(before.values())[:5] == pytest.approx(
        [each * SIZE for each in (*expected, sum(expected))], abs=4 * COUNT
    )
    assert f"{sum(expected):.2f} bytes each" in str(step).splitlines()[-3]
    assert [feed(step, model) for _ in range(window)][-1].updated
    assert told(step) == before
    with step.fp32_weights():
        assert told(step) == before


@pytest.mark.cpu_only
@pytest.mark.parametrize("storage", [None, "24/8", "24/8/8", lambda name, _: "24/8/8" if name < "2" else None])
def test_the_total_is_what_is_alive_in_an_open_window(storage):
    with Alive(SIZE) as alive:
        model = matrices()
        step = OptimizerStep(optim.AdamW(model), model, storage=storage, accumulation_steps=3, engine="torch")
        total = told(step)["total"]
        for _ in range(5):
            feed(step, model)
    assert alive.total == pytest.approx(total, rel=0.002)


@pytest.mark.parametrize("name", NAMES)
def test_the_state_of_every_listed_optimizer_is_foreseen(name):
    model = nn.ParameterList(torch.ones(shape, dtype=torch.bfloat16) for shape in ((40, 30), (30, 30)))
    step = OptimizerStep(maker(name)(model), model, storage="24/8")
    before = told(step)
    feed(step, model)
    assert told(step) == before


def test_an_unknown_optimizers_state_is_not_guessed():
    model = matrices()
    step = OptimizerStep(type("Mine", (optim.AdamW,), {})(model), model)
    assert "state" not in told(step) and "total" not in told(step) and "not known until" in str(step)
    feed(step, model)
    assert told(step)["state"] == 8 * SIZE + 4 * COUNT


@pytest.mark.full
@pytest.mark.cpu_only
def test_another_packages_quantised_state_counts_as_it_is_stored():
    model = matrices(torch.float32)
    optimizer = found("torchao.optim", "AdamW8bit")(model)
    step = OptimizerStep(optimizer, model)
    with torch.compiler.set_stance("force_eager"):
        feed(step, model)
    assert 2 * SIZE < told(step)["state"] < 2.2 * SIZE


def test_frozen_and_lazy_weights():
    model = nn.ModuleList([matrices(), matrices().requires_grad_(False), nn.LazyLinear(3, dtype=torch.bfloat16)])
    step = OptimizerStep(optim.AdamW([*model[0], *model[1][:1], *model[2].parameters()]), model)
    assert told(step)["weights"] == 2 * SIZE and f"does not train take {2 * SIZE:,} bytes" in str(step)
    assert str(step).startswith(f"{step!r}\nStored for {SIZE:,} trained parameters:")


def test_a_group_counts_as_soon_as_it_is_added():
    model = matrices()
    step = OptimizerStep(optimizer := optim.SGD(list(model)[:1]), model, storage="24/8/8")
    optimizer.add_param_group({"params": list(model)[1:]})
    assert told(step)["total"] == (3 + CODED) * SIZE and "does not train" not in str(step)
    optimizer.param_groups[0]["params"].append(model[1])
    assert told(step)["total"] == (3 + CODED) * SIZE
    with pytest.raises(ValueError, match="twice|more than"):
        feed(step, model)


def test_a_model_on_the_meta_device_is_told_of_as_if_on_a_gpu():
    with torch.device("meta"):
        model = matrices()
    step = OptimizerStep(optim.AdamW(model), model, storage="24/8/8", offload="all", accumulation_steps=8)
    assert "6.05 bytes each" in str(step)
    # The device has the weights, one of four gradients, and a 64th of them that waits.
    assert [told(step)[key] / SIZE for key in ("device", "host")] == pytest.approx([2.5 + 2 / 64, 1 + 3 * CODED], 1e-3)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "storage"),
    [*((name, "24/8/8") for name in ("Adafactor", "lion_pytorch.Lion", "NAdam")), ("NAdam", None), ("Adamax", "32/16")],
)
def test_the_peak_of_an_optimizers_own_step_with_one_tensor_of_40_percent(name, storage):
    with Alive(10 * 2**19) as alive:
        model = nn.ParameterList(torch.ones(rows, 1024, dtype=torch.bfloat16) for rows in [2048, *[256] * 12])
        step = OptimizerStep(maker(name)(model), model, storage=storage, accumulation_steps=2)
        expected = told(step)["device"]
        for _ in range(4):
            step(sum(p.sum().float() for p in model))
    assert alive.peak == pytest.approx(expected, rel=0.05)
