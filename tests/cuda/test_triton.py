"""When the triton engine waits for a GPU. On the CUDA stand-in alone, Triton's interpreter runs the kernels."""

from functools import partial

import pytest
import torch
from torch.optim import AdamW

from tests import cuda_standin
from tests.cuda_standin.activity import watching
from tests.engines.twin import Twin, exact_gradient, random_parameters

kernels = pytest.importorskip("ampstep.engines.triton.kernels")
triton_engine = pytest.importorskip("ampstep.engines.triton.engine")
pytestmark = pytest.mark.cuda_only


@pytest.fixture
def watch(monkeypatch):
    """`watching`, with the kernels among its entries."""
    activities = []

    def launch(name, run, *args, **options):
        for activity in activities[-1:]:
            activity.note(name, False)
        if not cuda_standin.is_installed():
            return run(*args, **options)
        from tests.cuda_standin.installed import listening

        with listening(None):  # The interpreter copies its arguments to the host and back.
            return run(*args, **options)

    for name in ("measure", "total", "merge", "decide", "apply"):
        kernel = getattr(kernels, name)
        monkeypatch.setattr(kernel, "run", partial(launch, name, kernel.run))
    if cuda_standin.is_installed():
        monkeypatch.setattr(triton_engine.TritonEngine, "why_unsupported_hardware", lambda *_: None)

    def recorded(action):
        with watching() as activity:
            activities.append(activity)
            action()
        activities.clear()
        return [each.what for each in activity.entries if each.waits or each.what in ("record", "decide", "apply")]

    return recorded


@pytest.mark.parametrize("lr", ["number", "on the GPU"])
def test_the_host_waits_for_the_outcome_only(mode, lr, watch):
    def make_optimizer(parameters):
        return AdamW(parameters, lr=0.125 if lr == "number" else torch.tensor(0.125), eps=1e-2, fused=True)

    twin = Twin(random_parameters(mode), make_optimizer, mode, "triton")
    for _ in range(3):
        twin.update(shares=(1, 3))
    for _ in range(2):  # Being watched changes what torch's guards see, so the first time builds a plan.
        losses = [twin.loss([exact_gradient(p) for p in twin.parameters]) for _ in range(2)]
        assert [watch(partial(twin.step, loss)) for loss in losses] == [[], []]
        order = watch(twin.step.flush)
    assert order == ["record", "decide", "apply", "event"]
