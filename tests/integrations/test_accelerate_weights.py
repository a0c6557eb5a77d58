"""The other places where Accelerate reads, moves or saves weights and state, or starts training again."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

accelerate = pytest.importorskip("accelerate")

from safetensors.torch import load_file

from ampstep import OptimizerStep
from ampstep.integrations.accelerate import prepare_step
from tests.integrations.accelerate_runs import LR, STORAGES, Ours, Stock, Weights, assert_follows, flat, masters
from tests.support import assert_same, without_masters

pytestmark = pytest.mark.cpu_only
each_storage = pytest.mark.parametrize("storage", STORAGES)


def in_phases_of_two(end):
    """Plain fp32, with a new optimizer for each phase."""
    model = Weights()
    for index in range(end):
        if index % 2 == 0:
            optimizer = torch.optim.AdamW(model.parameters(), LR)
        model(index).backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model)


@pytest.mark.parametrize("frees", [False, True])
@each_storage
def test_phases_and_retries_keep_the_masters(storage, frees):
    accelerator, model, indices, kept = accelerate.Accelerator(cpu=True), Weights(torch.bfloat16), iter(range(16)), []

    attempts = iter(range(1, 9))

    @accelerate.find_executable_batch_size(starting_batch_size=256)
    def train(batch_size):
        if frees:
            accelerator.free_memory()
        prepared, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), LR))
        step = prepare_step(accelerator, optimizer, prepared, storage=storage)
        kept[:] = [step] if frees else []
        for _ in range(2):
            step(prepared(next(indices)))
        if next(attempts) < 8:
            raise RuntimeError("CUDA out of memory.")
        return masters(step, model)

    assert_follows(train(), in_phases_of_two(16), storage)


@each_storage
def test_free_memory_frees_the_step(storage):
    run = Ours(storage).train(0, 1)
    step = weakref.ref(vars(run).pop("step"))
    gc.collect()
    assert step() is not None
    run.accelerator.clear()
    assert step() is None


@each_storage
def test_preparing_an_optimizer_that_has_trained_keeps_its_state(storage, caplog):
    """`prepare` moves the state by saving and loading it."""
    model, accelerator = Weights(torch.bfloat16), accelerate.Accelerator(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    step = OptimizerStep(optimizer, model, storage=storage)
    for index in range(3):
        step(model(index))
    before = copy.deepcopy([masters(step, model), without_masters(optimizer.state_dict())])
    model, optimizer = accelerator.prepare(model, optimizer)
    after = prepare_step(accelerator, optimizer, model, storage=storage)
    with after.fp32_weights():
        assert_same([flat(model), without_masters(optimizer.state_dict())], before)
    assert after(model(3)).updated and caplog.messages == []


@pytest.mark.parametrize("mixed", ["no", "bf16"])
@pytest.mark.parametrize("keeps_wrapper", [False, True])
@each_storage
def test_unwrapping_and_exporting_in_mid_run(storage, mixed, keeps_wrapper, tmp_path):
    expected = Stock().train(0, 4).weights(), Stock().train(0, 8).weights()
    run = Ours(storage, mixed_precision=mixed).train(0, 4)
    bare = run.accelerator.unwrap_model(run.model, keep_fp32_wrapper=keeps_wrapper)
    assert run.accelerator.get_state_dict(run.model)["first"].dtype is torch.bfloat16
    with run.step.fp32_weights():
        state = run.accelerator.get_state_dict(run.model)
        run.accelerator.save_model(bare, tmp_path)
    assert_same(load_file(tmp_path / "model.safetensors"), state)
    assert_follows(torch.cat([each.flatten() for each in state.values()]), expected[0], storage)
    assert_follows(run.train(4, 8).weights(), expected[1], storage)


def test_a_schedule_free_optimizer(tmp_path):
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree

    def evaluated(make):
        for first in (0, 4, 8):
            run = make().load(tmp_path) if first else make()
            masters_in = run.step.fp32_weights if isinstance(run, Ours) else nullcontext
            with masters_in():
                run.optimizer.train()
            run.train(first, first + 4)
            with masters_in():
                run.optimizer.eval()
            run.save(tmp_path)
        return run.weights()

    expected = evaluated(lambda: Stock(kind=kind))
    assert_follows(evaluated(lambda: Ours(kind=kind)), expected)
