"""torch.distributed.checkpoint, on one process. It loads only into what a fresh step's `state_dict()` offers."""

from functools import partial

import pytest
import torch
from torch import optim

from ampstep import CheckpointError, OptimizerStep
from tests.checkpoint.runs import Run
from tests.checkpoint.test_optimizer_state import OPTIMIZERS, maker
from tests.support import assert_same, mlp, mlp_loss

dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(run, folder):
    dcp.save({"model": run.model, "step": run.step}, checkpoint_id=folder)
    return run


def load(run, folder):
    dcp.load({"model": run.model, "step": run.step}, checkpoint_id=folder)
    return run


def check_resume(build, folder, stop=7, end=12):
    run = save(build(seed=0).train(0, stop), folder)
    assert_same(load(build(seed=1), folder).train(stop, end).observed(), run.train(stop, end).observed())


@pytest.mark.parametrize("stop", [0, 1, 6, 8])
def test_resume(mode, engine, stop, tmp_path):
    check_resume(partial(Run, mode, engine, faults={4: "gradient"}), tmp_path, stop)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name, tmp_path):
    check_resume(partial(Run, "bf16-master", optimizer=maker(name)), tmp_path)


@pytest.mark.parametrize("stop", [0, 4])
def test_rolling_back_a_live_run(stop, tmp_path):
    run = save(Run("fp16-master").train(0, stop), tmp_path)
    expected = run.train(stop, 11).observed()
    assert_same(load(run, tmp_path).train(stop, 11).observed(), expected)


def test_converted_to_one_file(mode, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    run = save(Run(mode, optimizer=maker("SGD")).train(0, 7), tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file.pt")
    resumed = Run(mode, optimizer=maker("SGD"), seed=1).load(torch.load(tmp_path / "file.pt", weights_only=True))
    assert_same(resumed.train(7, 12).observed(), run.train(7, 12).observed())


def test_lbfgs_whose_flat_vectors_have_the_shape_of_its_parameter(tmp_path):
    class ClosureRun(Run):
        def loss(self, index):
            return partial(super().loss, 0)

    def lbfgs(model):
        return optim.LBFGS([model[0].bias], lr=0.3, max_iter=3)

    check_resume(partial(ClosureRun, optimizer=lbfgs, accumulation_steps=1, clip=None), tmp_path, 2, 4)


class Preconditioned(optim.Optimizer):
    """Keeps a matrix of rows × rows per parameter, as Shampoo does."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            left = self.state[p].setdefault("left", torch.eye(len(p))).addmm_(p.grad, p.grad.T)
            p.sub_(torch.linalg.solve(left, p.grad), alpha=self.param_groups[0]["lr"])


def test_state_of_other_shapes_is_not_expected_as_a_tensor(tmp_path):
    check_resume(partial(Run, optimizer=lambda model: Preconditioned([model[0].weight, model[3].weight])), tmp_path)


def test_state_that_the_template_lacks_is_an_error(tmp_path):
    resumed = Run(hooks=[])
    resumed.model[0].requires_grad_(False)
    save(Run(hooks=[]).train(0, 6), tmp_path)
    with pytest.raises(CheckpointError, match="unfreeze"):
        load(resumed, tmp_path)


def test_offering_a_template_changes_nothing():
    run, calls = Run(), []
    run.optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    random = torch.get_rng_state()
    assert run.step.state_dict()["optimizer_state"]["0.weight"]["tensors"].keys() == {"exp_avg", "exp_avg_sq"}
    assert not run.optimizer.state and not calls and torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(("saved", "loading"), [(None, "32/16"), (None, "16/16"), ("32/16", "24/8")])
def test_another_storage_in_a_step_that_has_updated_says_what_to_do(saved, loading, tmp_path):
    def job(storage):
        step = OptimizerStep(torch.optim.AdamW((model := mlp("bf16-master")).parameters()), model, storage=storage)
        step(mlp_loss(step, model, 0))
        return {"model": model, "step": step}

    dcp.save(job(saved), checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="does not fit.*has not updated yet"):
        dcp.load(job(loading), checkpoint_id=tmp_path)
