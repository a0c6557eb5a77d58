"""Each optimizer of five packages matches its plain loop bit for bit, through a resume, or is refused."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ampstep import OptimizerStep, UnsupportedError
from tests import other_optimizers as others
from tests.checkpoint.runs import Run
from tests.support import assert_same, gradient, make_step, parameter, through_a_file

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]

MODES = ["fp32", "fp16", "bf16-master"]
SLOW = {"pytorch_optimizer": pytest.mark.full}
PACKAGES = [pytest.param(name, marks=SLOW.get(name, ())) for name in others.PACKAGES]
REFUSED = {
    "AdaHessian": "create_graph",
    "Adahessian": "create_graph",
    "SophiaH": "create_graph",
    "AdaLOMO": "inside the backward pass",
    "LOMO": "inside the backward pass",
    "CPUOffloadOptimizer": "inside the backward pass",
    "GSAM": "backward passes of its own",
    "SafeFP16Optimizer": "Pass the optimizer that it wraps",
}
REFUSED_WITH_MASTERS = {"DeMo": "Use fp32 weights"}


@pytest.fixture(autouse=True)
def _eager():
    """torchao compiles its update."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def one_rank(monkeypatch):
    """Two of them need a process group."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def check(name, kind, mode):
    if name == "CPUOffloadOptimizer":  # Its constructor needs a GPU.
        optimizer = kind.__new__(kind)
        optimizer.optim_dict, optimizer.d_opt = {}, None
        with pytest.raises(UnsupportedError, match=REFUSED[name]):
            OptimizerStep(optimizer)
    elif reason := (REFUSED | (REFUSED_WITH_MASTERS if "master" in mode else {})).get(name):
        with pytest.raises(UnsupportedError, match=reason):
            others.resumed_run(kind, mode)
    else:
        assert_same(others.resumed_run(kind, mode), others.plain_run(kind))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("package", PACKAGES)
def test_every_optimizer_matches_or_is_refused(package, mode):
    if not (kinds := others.classes(package)):
        pytest.skip(f"{package} is not installed")
    failures = {}
    for name, kind in kinds.items():
        try:
            check(name, kind, mode)
        except (Exception, pytest.fail.Exception) as error:
            failures[name] = repr(error)[:300]
    assert failures == {}


def test_the_manual_lists_the_refused():
    manual = (Path(__file__).parents[1] / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    assert {*REFUSED, *REFUSED_WITH_MASTERS} <= set(re.findall(r"`(\w+)`", manual))


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_low_bit_state_keeps_its_class_and_is_a_copy(name, mode):
    kind = getattr(pytest.importorskip("torchao.optim"), name)

    def build():
        p = parameter(torch.zeros(64, 64), mode)
        optimizer = kind([p], lr=0.1)
        return p, optimizer, make_step(optimizer, mode=mode)

    (p, optimizer, step), (q, loaded, resumed), g = build(), build(), torch.randn(2, 64, 64)
    step(gradient(p, g[0]))
    saved = step.state_dict()
    q.data.copy_(p)
    step(gradient(p, g[1]))
    for state in (saved, saved, through_a_file(saved)):
        kept = q.detach().clone()
        resumed.load_state_dict(state)
        resumed(gradient(q, g[1]))
        assert type(loaded.state[q]["exp_avg"]) is type(optimizer.state[p]["exp_avg"]) is not torch.Tensor
        assert torch.equal(q, p) and torch.equal(loaded.state[q]["exp_avg"].codes, optimizer.state[p]["exp_avg"].codes)
        q.data.copy_(kept)


def test_gradient_release_is_refused():
    optimi, model = pytest.importorskip("optimi"), nn.Linear(1, 1)
    optimizer = optimi.AdamW(model.parameters(), lr=0.1, gradient_release=True, triton=False)
    optimi.prepare_for_gradient_release(model, optimizer)
    with pytest.raises(UnsupportedError, match="gradient_release=True.*Turn that off"):
        OptimizerStep(optimizer, model, precision="fp16", loss_scale=1024)


def test_any_optimizer_that_steps_inside_backward_is_refused_before_it_does():
    p = parameter([0.0])
    optimizer = torch.optim.SGD([p], lr=1)
    step = OptimizerStep(optimizer, loss_scale=1024)
    with p.register_post_accumulate_grad_hook(lambda _: optimizer.step()):
        for _ in range(2):
            with pytest.raises(UnsupportedError, match="during the backward pass"):
                step(gradient(p, 1))
    assert step(gradient(p, 1)).updated and p.item() == -1


def test_a_wrapper_that_never_calls_the_base_constructor(mode):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        param_groups = property(lambda self: self.inner.param_groups)
        state = property(lambda self: self.inner.state)
        defaults = property(lambda self: self.inner.defaults)

        def step(self):
            self.inner.step()

    def run(wrap, seed=0):
        return Run(mode, seed=seed, scheduler=None, optimizer=lambda model: wrap(torch.optim.AdamW(model.parameters())))

    resumed = run(Wrapper, seed=1).load(run(Wrapper).train(0, 4).save()).train(4, 9)
    assert_same(resumed.model.state_dict(), run(lambda inner: inner).train(0, 9).model.state_dict())
