"""A step that is called inside a compiled function runs as it does outside."""

import pytest
import torch
from torch import nn

from ampstep import OptimizerStep
from tests.support import assert_same

pytestmark = pytest.mark.cpu_only


def trained(mode, engine, backend):
    torch.manual_seed(0)
    model = nn.Linear(4, 3).to(torch.bfloat16 if mode == "bf16-master" else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    step = OptimizerStep(optimizer, model, precision=mode, engine=engine, max_grad_norm=1.0, accumulation_steps=2)

    def micro_batch(x, is_last):
        with step.autocast():
            loss = model(x).float().square().mean()
        step(loss, weight=len(x))
        if is_last:
            step.flush()

    run = micro_batch if backend is None else torch.compile(micro_batch, backend=backend)
    for index in range(7):
        run(torch.randn(2, 4), index == 6)
    assert step.updates == 4
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo")
@pytest.mark.parametrize("mode", ["fp32", "bf16-master"])
def test_only_the_forward_pass_is_traced(mode, engine):
    traced = set()

    def backend(graph, inputs):
        traced.update(getattr(node.target, "__name__", node.target) for node in graph.graph.nodes)
        return graph.forward

    torch.compiler.reset()
    assert_same(trained(mode, engine, backend), trained(mode, engine, None))
    assert "linear" in traced and not any("foreach" in name or name.endswith("add_") for name in traced)
