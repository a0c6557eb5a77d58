"""A checkpoint's masters go only to the weights that were saved with them."""

import logging
import zlib
from functools import partial

import pytest
import torch
from torch.optim import SGD

from ampstep import EMA, Compact, OptimizerStep
from tests.checkpoint import fixture_run as fixture
from tests.compact.support import Run, name_of
from tests.support import assert_same, gradient, through_a_file, weights

STORAGES = [None, (32, 32), (24, 8), (16, 16)]
LOW_BIT = 2.0**-10
each_storage = pytest.mark.parametrize("bits", STORAGES, ids=name_of)
each_order = pytest.mark.parametrize("order", [("model", "step"), ("step", "model")], ids="-".join)


def standing_still(values, bits, **options):
    return Run(values, bits, partial(SGD, lr=0.0), **options)


def checkpoint(bits):
    """Of two tensors whose weights are 1 and 2, and whose masters are a little more."""
    run = standing_still([[0.0, 0.0]] * 2, bits).train(0, 1)
    run.set_masters(*(torch.full((2,), value + LOW_BIT) for value in (1, 2)))
    return through_a_file({"model": run.model.state_dict(), "step": run.step.state_dict()})


def masters(run):
    return [each.tolist() for each in run.masters()]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.every_case
@pytest.mark.parametrize("source", STORAGES, ids=name_of)
@each_storage
def test_a_model_that_was_never_loaded_keeps_its_values_and_is_named_once(source, bits, caplog):
    """Its first tensor happens to be the saved one, and its second has one of the saved elements."""
    run = standing_still([[1.0, 1.0], [2.0, 5.0]], bits)
    run.step.load_state_dict(checkpoint(source)["step"])
    assert not warnings(caplog)
    first = 1 + LOW_BIT * ((16, 16) not in (source, bits))
    assert masters(run) == masters(run.train(0, 3)) == [[first, first], [2, 5]]
    (message,) = warnings(caplog)
    assert "checkpoint: 1." in message and "Was the model loaded?" in message


@pytest.mark.parametrize("source", STORAGES[:3], ids=name_of)
@pytest.mark.parametrize("mode", ["fp32", "fp16-master"])
def test_in_another_precision_too(source, mode, engine, caplog):
    run = standing_still([[1.0, 1.0], [3.0, 5.0]], None, mode=mode, engine=engine)
    run.step.load_state_dict(checkpoint(source)["step"])
    found = masters(run.train(0, 2))
    if source and mode == "fp16-master":  # It cannot tell, so the low bits go to whatever it has.
        assert found == [[1 + LOW_BIT] * 2, [3 + LOW_BIT, 5 + 2 * LOW_BIT]] and not warnings(caplog)
    else:
        assert found == [[1 + LOW_BIT] * 2, [3, 5]] and len(warnings(caplog)) == 1


@each_storage
@each_order
@pytest.mark.parametrize("in_place", [False, True])
def test_a_loaded_model_is_no_cause_for_a_warning(bits, order, in_place, engine, caplog):
    saved, run = checkpoint(bits), standing_still([[1.0, 1.0], [7.0, 7.0]], bits, engine=engine)
    for part in order:
        if part == "model" and in_place:
            for p, values in zip(run.parameters, saved["model"].values(), strict=True):
                p.data.copy_(values)
        else:
            getattr(run, part).load_state_dict(saved[part])
    low = LOW_BIT * (bits != (16, 16))
    assert masters(run.train(0, 2)) == [[1 + low] * 2, [2 + low] * 2] and not warnings(caplog)


@pytest.mark.parametrize("bits", STORAGES[:3], ids=name_of)
@pytest.mark.parametrize("comes_back", [False, True])
def test_other_weights_that_are_loaded_after_a_resume_get_none_of_its_low_bits(bits, comes_back, engine, caplog):
    saved, run = checkpoint(bits), standing_still([[0.0, 0.0]] * 2, bits, engine=engine)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    run.model.load_state_dict(saved["model"] | {"1": torch.tensor([2.0, 5.0])})
    assert masters(run) == [[1 + LOW_BIT] * 2, [2, 5]]
    if comes_back:
        run.model.load_state_dict(saved["model"])
    assert masters(run.train(0, 1))[1] == ([2 + LOW_BIT] * 2 if comes_back else [2, 5])
    assert len(warnings(caplog)) == (not comes_back)


@pytest.mark.parametrize("bits", [None, Compact(32, 16)], ids=str)
@each_order
@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.Sequential], ids=["bare", "wrapped"])
def test_a_resume_is_exact_when_the_forward_pass_edits_the_weights(bits, order, wrap, engine, caplog):
    def build():
        torch.manual_seed(0)
        model = torch.nn.Embedding(4, 8, max_norm=1.0).bfloat16()
        step = OptimizerStep(SGD(model.parameters(), lr=0.3), wrap(model), storage=bits, engine=engine)
        return {"model": model, "step": step}

    def train(run, rows):
        for row in rows:
            run["step"](-run["model"](torch.tensor([row, 3])).float().square().sum())
        with run["step"].fp32_weights():
            return run["model"].weight.detach().clone()

    run, resumed = build(), build()
    train(run, [0, 1])
    saved = through_a_file({name: each.state_dict() for name, each in run.items()})
    for part in order:
        resumed[part].load_state_dict(saved[part])
    assert_same(train(resumed, [0, 2]), train(run, [0, 2]))
    assert not warnings(caplog)


@each_storage
@each_order
def test_a_weight_that_was_frozen_when_it_was_saved_is_no_cause_for_a_warning(bits, order, caplog):
    model = torch.nn.ParameterList(torch.ones(2, dtype=torch.bfloat16) for _ in range(2))
    model[1].requires_grad_(False)
    saved = {"model": model.state_dict(), "step": OptimizerStep(SGD(model.parameters(), lr=0.0), model).state_dict()}
    run = standing_still([[7.0, 7.0]] * 2, bits)
    for part in order:
        getattr(run, part).load_state_dict(saved[part])
    assert masters(run.train(0, 1)) == [[1, 1]] * 2 and not warnings(caplog)


@pytest.mark.parametrize("order", ["model step model step", "model step step", "step model step"])
@each_storage
def test_a_checkpoint_with_a_halfway_master_is_loaded_twice(order, bits, caplog):
    exact, source = torch.tensor([1 + 2.0**-8, 1 + LOW_BIT]), standing_still([[0.0, 0.0]], (32, 16))
    source.set_masters(exact)
    saved = {"model": source.model.state_dict(), "step": source.step.state_dict()}
    run = standing_still([[7.0, 7.0]], bits)
    for part in order.split():
        getattr(run, part).load_state_dict(saved[part])
    assert masters(run.train(0, 1)) == [[1 + 2.0**-7, 1] if bits == (16, 16) else exact.tolist()]
    assert not warnings(caplog)


@each_storage
def test_another_steps_update_ends_the_resume(bits, caplog):
    saved, run = checkpoint(bits), standing_still([[7.0, 7.0]] * 2, bits)
    run.model.load_state_dict(saved["model"])
    run.step.load_state_dict(saved["step"])
    other = OptimizerStep(SGD(run.parameters, lr=0.0))
    for _ in range(2):
        assert other(gradient(run.parameters[0], 1.0)).updated
        run.model.load_state_dict({name: 2 * weight for name, weight in run.model.state_dict().items()})
    assert masters(run) == [[4, 4], [8, 8]] and not warnings(caplog)


@each_storage
def test_a_state_that_is_overwritten_before_the_model_is_loaded(bits):
    saved, run = checkpoint(bits), standing_still([[7.0, 7.0]] * 2, bits)
    run.step.load_state_dict(saved["step"])
    for tensor in saved["step"].get("masters", {}).values():
        tensor.zero_()
    run.model.load_state_dict(saved["model"])
    assert masters(run)[0] == [1 + LOW_BIT * (bits != (16, 16))] * 2


@pytest.mark.parametrize("bits", STORAGES[:3], ids=name_of)
def test_a_state_that_is_saved_beside_an_average_goes_with_the_models_own_weights(bits, caplog):
    run = Run([[1.0, 1.0]], bits, partial(SGD, lr=0.25 + LOW_BIT), hooks=[ema := EMA(0.9)])
    for _ in range(2):
        run.feed(1.0)
    run.parameters[0].data[1] = 3.0
    with ema.applied():
        state = run.step.state_dict()
    resumed = Run([[0.0, 0.0]], bits, partial(SGD, lr=0.0), hooks=[EMA(0.9)])
    resumed.step.load_state_dict(state)
    resumed.model.load_state_dict(run.model.state_dict())
    assert masters(resumed) == masters(run) and masters(run)[0][0] == 0.5 - 2 * LOW_BIT


@pytest.mark.parametrize("transposed", [False, True])
def test_the_checksum_is_the_crc_of_the_weights_bytes_in_any_layout(transposed):
    run = standing_still([[[1.0, 2.0], [-2.0, 0.5]]], (24, 8))
    if transposed:
        run.parameters[0].data = run.parameters[0].data.t().contiguous().t()
    (entry,) = run.step.state_dict()["run"][1]["parameters"]
    assert (entry["checksum"], entry["checksum_of"]) == (zlib.crc32(bytes.fromhex("803f 0040 00c0 003f")), None)


@each_order
def test_an_edit_that_version_1_had_yet_to_see_costs_no_other_elements_low_bits(order, caplog):
    saved, run = torch.load(fixture.path_of(1, "bf16-master", None)), fixture.FixtureRun("bf16-master", "auto")
    expected = saved["step"]["masters"]["0.weight"].clone()
    saved["model"]["0.weight"][0, 0] = expected[0, 0] = 4.0
    for part in order:
        getattr(run, part).load_state_dict(saved[part])
    assert_same(weights(run.step)[0].cpu(), expected)
    assert run.step(gradient(run.model[0].weight, 1.0)).updated and "model loaded" not in caplog.text
