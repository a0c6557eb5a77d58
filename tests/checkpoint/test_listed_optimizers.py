"""An optimizer that holds others in a list, a tuple or a dict."""

import pytest
import torch
from torch.optim import SGD, Adam, Optimizer

from ampstep import OptimizerStep
from tests.checkpoint.fixture_run import FOLDER, eighths
from tests.support import assert_same, gradient, through_a_file

SHAPES = [(64, 64), (3,)]
CONTAINERS = {"list": list, "tuple": tuple, "dict": lambda inner: dict(zip("ab", inner, strict=True))}


class Both(Optimizer):
    """Adam for the first parameter and SGD for the second. Its `state_dict()` knows nothing of theirs."""

    def __init__(self, parameters, container):
        super().__init__(parameters, {})
        self.held = container([Adam(parameters[:1], lr=0.01), SGD(parameters[1:], lr=0.01, momentum=0.9)])

    def inner(self):
        return list(self.held.values() if isinstance(self.held, dict) else self.held)

    def step(self, closure=None):
        for each in self.inner():
            each.step()


class SavesBoth(Both):
    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner()]}

    def load_state_dict(self, state):
        for each, own in zip(self.inner(), state["inner"], strict=True):
            each.load_state_dict(own)


class SharesItsState(Both):
    def __init__(self, parameters, container):
        super().__init__(parameters, container)
        for each in self.inner():
            each.state = self.state


class Run:
    def __init__(self, kind=SavesBoth, container=list, shapes=SHAPES):
        self.model = torch.nn.ParameterList(eighths(shape, 50).bfloat16() for shape in shapes)
        self.optimizer = kind(list(self.model), container)
        self.step = OptimizerStep(self.optimizer, self.model)

    def train(self, start, stop):
        for index in range(start, stop):
            self.step(sum(gradient(p, eighths(p.shape, index)) for p in self.model))
        return self

    def save(self):
        return through_a_file({"model": self.model.state_dict(), "step": self.step.state_dict()})

    def load(self, saved):
        self.model.load_state_dict(saved["model"])
        self.step.load_state_dict(saved["step"])
        return self

    def assert_as_plain_torch_after(self, updates):
        weights = [eighths(p.shape, 50) for p in self.model]
        plain = Both(weights, list)
        for index in range(updates):
            for each in weights:
                each.grad = eighths(each.shape, index)
            plain.step()
        assert_same([master.detach() for _, master in self.step.named_parameters()], weights)
        for ours, theirs, p, weight in zip(self.optimizer.inner(), plain.inner(), self.model, weights, strict=True):
            assert_same(ours.state[p], theirs.state[weight])


@pytest.mark.parametrize("container", CONTAINERS)
def test_its_own_load_state_dict_is_exact(container):
    run, resumed = Run(container=CONTAINERS[container]).train(0, 3), Run(container=CONTAINERS[container])
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    with run.step.fp32_weights(), resumed.step.fp32_weights():
        resumed.model.load_state_dict(run.model.state_dict())
    resumed.train(3, 6).assert_as_plain_torch_after(6)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("kind", [Both, SavesBoth, SharesItsState])
@pytest.mark.parametrize("stop", [0, 3])
def test_the_steps_state_resumes_it_exactly(kind, container, stop):
    saved = Run(kind, CONTAINERS[container]).train(0, stop).save()
    Run(kind, CONTAINERS[container]).load(saved).train(stop, 6).assert_as_plain_torch_after(6)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", [Both, SavesBoth])
def test_a_distributed_checkpoint_resumes_it_exactly(kind, tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    run, resumed = Run(kind).train(0, 3), Run(kind)
    dcp.save({"model": run.model, "step": run.step}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "step": resumed.step}, checkpoint_id=tmp_path)
    resumed.train(3, 6).assert_as_plain_torch_after(6)


def test_the_inner_state_is_saved_once(tmp_path):
    torch.save(Run(shapes=[(256, 256), (3,)]).train(0, 1).step.state_dict(), tmp_path / "step.pt")
    assert (tmp_path / "step.pt").stat().st_size / 256**2 == pytest.approx(4 + 8, abs=0.3)


@pytest.mark.cpu_only
def test_a_checkpoint_that_lists_only_the_outer_optimizer_opens_whole():
    saved = torch.load(FOLDER / "v1/listed.pt", weights_only=True)
    assert saved["step"]["run"][1]["optimizers"][0]["classes"] == ["SavesBoth"]
    run = Run(shapes=[(2, 3), (3,)]).load(saved)
    assert_same([each["state"] for each in run.optimizer.state_dict()["inner"]], saved["inner states"])
    assert_same([master.detach() for _, master in run.step.named_parameters()], saved["masters"])
    assert run.train(3, 6).step.updates == 6
