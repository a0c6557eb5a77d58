"""A drop-in optimizer's checkpoints are the two that every tool writes: the model's and the optimizer's."""

import pytest
import torch
from torch import nn

import ampstep
from ampstep import OptimizerStep, fp32_state_dict
from tests.memory import Alive
from tests.optim.support import Loop, assert_follows, plain
from tests.support import assert_same, through_a_file

each_storage = pytest.mark.parametrize("storage", [None, "32/16", "24/8", "24/4", "16/8"])


@each_storage
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RMSprop", "Adagrad", "Adafactor", "Muon"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")], ids=str)
def test_a_resume_is_exact(kind, storage, dtype, order):
    loop = Loop(kind, dtype, storage=storage).train(0, 1)
    resumed = Loop(kind, dtype, storage=storage, seed=7).load(through_a_file(loop.saved()), order)
    assert_same(resumed.train(2, 3).masters(), loop.train(2, 3).masters())


@each_storage
def test_so_is_one_that_was_saved_inside_fp32_weights(storage):
    loop = Loop(storage=storage).train(0, 1)
    with loop.optimizer.fp32_weights():
        saved = through_a_file(loop.saved())
    assert_same(Loop(storage=storage, seed=7).load(saved).masters(), loop.masters())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
@pytest.mark.parametrize("storage", ["32/8", "24/8"])
def test_a_step_resumes_from_an_export_whose_masters_have_ties(storage, order):
    def job():
        model = nn.ParameterList([torch.ones(3, dtype=torch.bfloat16)])
        return model, OptimizerStep(torch.optim.SGD(model.parameters(), lr=1), model, storage=storage)

    (model, step), resumed = job(), job()
    step((model[0] * torch.tensor([-(2**-8), 2**-12, 0])).sum())
    saved = through_a_file((fp32_state_dict(model.state_dict(), step.state_dict()), step.state_dict()))
    for index in order:
        resumed[index].load_state_dict(saved[index])
    with resumed[1].fp32_weights():
        assert resumed[0][0].tolist() == [1 + 2**-8, 1 - 2**-12, 1]


@each_storage
def test_a_resume_that_loads_before_the_model_is_cast(storage):
    loop = Loop(storage=storage).train(0, 1)
    resumed = Loop(dtype=torch.float32, storage=storage, seed=7).load(through_a_file(loop.saved()))
    resumed.model.bfloat16()
    assert_same(resumed.train(2, 3).masters(), loop.train(2, 3).masters())


@each_storage
def test_it_goes_on_from_the_files_of_torchs_class(storage):
    loop = Loop(dtype=torch.float32, storage=storage, seed=7).load(through_a_file(plain().train(0, 1).saved()))
    assert_follows(loop.train(2, 3), plain().train(0, 1, 2, 3), {None: 0, "24/4": 0.4}.get(storage, 0.05))


@each_storage
def test_torchs_class_goes_on_from_its_files(storage):
    saved = through_a_file((loop := Loop(storage=storage, lr=0.01).train(0, 1)).saved())
    saved["model"] = fp32_state_dict(saved["model"], saved["optimizer"])
    assert_same([each.cpu() for each in saved["model"].values()], [each.cpu() for each in loop.masters()])
    share = {None: 0, "16/8": 0.2, "24/4": 0.4}.get(storage, 0.05)
    assert_follows(plain(seed=7).load(saved).train(2, 3), plain(lr=0.01).train(0, 1, 2, 3), share)


@each_storage
@pytest.mark.parametrize("other", [None, "24/8", "32/32"])
@pytest.mark.parametrize("step_first", [False, True])
def test_its_files_move_to_a_step_and_back(storage, other, step_first):
    loop = Loop(storage=storage).train(0, 1)
    under_step, saved = Loop(module=torch.optim, seed=7), through_a_file(loop.saved())
    step = OptimizerStep(under_step.optimizer, under_step.model, storage=other) if step_first else None
    under_step.load(saved)
    step = step or OptimizerStep(under_step.optimizer, under_step.model, storage=other)
    close = {"rtol": 2**-15 if other == "24/8" else 2**-23, "atol": 0}
    with step.fp32_weights():
        torch.testing.assert_close([p.detach() for p in under_step.model], loop.masters(), **close)
    back = Loop(storage=storage, seed=8).load(through_a_file(under_step.saved()))
    torch.testing.assert_close(back.masters(), loop.masters(), **close)
    moments = [[state["exp_avg"] for state in each.saved()["optimizer"]["state"].values()] for each in (back, loop)]
    torch.testing.assert_close(*moments, rtol=0.15 * (other == "24/8"), atol=0.003 * (other == "24/8"))


@pytest.mark.full
@pytest.mark.parametrize(("storage", "most"), [("24/8", 7.1), ("24/4", 6.05)])
def test_the_bytes_that_adamw_allocates_in_training_a_save_and_a_load(storage, most, tmp_path, device):
    """The layers are 1/64 of the model each, and a gradient is made before it is added."""

    def job():
        model = nn.ParameterList(torch.ones(512, 1024, dtype=torch.bfloat16) for _ in range(64))
        return model, ampstep.optim.AdamW(model.parameters(), storage=storage, max_grad_norm=1.0)

    with Alive(64 * 512 * 1024, device, counts_files=False) as alive:
        model, optimizer = job()
        for _ in range(2):
            optimizer.zero_grad()
            for p in [*model] * 3:
                p.backward(torch.ones_like(p))
            optimizer.step()
        assert alive.total / alive.parameters < most and (alive.per_parameter() < most + 0.01 or device != "cpu")
        optimizer.zero_grad()
        torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
        assert alive.per_parameter() < most + 2.1  # A tensor that is being converted is 1/64 of the model.
    saved = torch.load(tmp_path / "optimizer.pt", map_location="cpu", mmap=True)
    with Alive(alive.parameters, device, counts_files=False) as alive:
        job()[1].load_state_dict(saved)
    assert alive.per_parameter() < most


@pytest.mark.parametrize("storage", [None, "32/8"])
def test_the_export_finds_several_optimizers_in_a_whole_checkpoint(storage):
    model = nn.ParameterList(torch.full((40,), value, dtype=torch.bfloat16) for value in (1, 2))
    optimizers = [ampstep.optim.SGD([each], lr=2**-12, storage=storage) for each in model]
    sum(model).sum().backward()
    for each in optimizers:
        each.step()
    saved = {"epoch": 1, "state_dict": model.state_dict(), "optimizers": [each.state_dict() for each in optimizers]}
    exported = fp32_state_dict(saved["state_dict"], saved)
    assert [each.unique().tolist() for each in exported.values()] == [[1 - 2**-12], [2 - 2**-12]]
