"""A user's loop, for `mypy --strict`."""

import torch
from torch import Tensor, nn

import ampstep


class Masking(ampstep.Hook):
    def on_backward(self, step: ampstep.OptimizerStep, loss: Tensor, backward_called: bool) -> bool:
        step.backward(loss)
        return True

    def before_update(self, step: ampstep.OptimizerStep) -> None:
        for name, parameter in step.named_parameters():
            if name.endswith("bias") and parameter.grad is not None:
                parameter.grad.zero_()


def train() -> list[float]:
    model: nn.Linear = ampstep.cast_model(nn.Linear(4, 1), torch.float16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    ema = ampstep.EMA(0.9)
    step = ampstep.OptimizerStep(
        optimizer,
        model,
        loss_scale=ampstep.LossScale(128),
        accumulation_steps=2,
        clip=ampstep.ClipNorm(1),
        weight_decay="decouple",
        no_decay=ampstep.biases_and_norms,
        scheduler=[torch.optim.lr_scheduler.StepLR(optimizer, 10), lambda updates: None],
        hooks=[ema, Masking(), ampstep.GradNormLogger(lambda norms, update: None)],
    )
    x = torch.randn(8, 4)
    losses: list[float] = []
    for _ in range(20):
        with step.autocast():
            loss: Tensor = model(x).float().square().mean()
        result: ampstep.StepResult = step({"fit": loss}, weight=len(x))
        if result and result.loss is not None:
            losses.append(result.loss)
    step.accumulation_steps = None
    step(lambda: model(x).float().square().mean())
    step.flush()
    with ema.applied():
        model(x.half())
    step.load_state_dict(step.state_dict())
    return losses
