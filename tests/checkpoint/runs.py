"""A small training run that can be stopped at any micro-batch, and looked at without the checkpoint code."""

import copy
import math

import torch
from torch.optim import AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR

from ampstep import EMA, AdaptiveClip, Hook, LossScale
from tests.support import make_step, mlp, mlp_loss, poisoned, through_a_file, weights


class CountSkips(Hook):
    """A user's hook with state."""

    def __init__(self):
        self.reasons = {"all": [], "count": torch.zeros(1, device="cpu")}

    def on_skip(self, step, result):
        self.reasons["all"].append(result.reason)
        self.reasons["count"] += 1

    def state_dict(self):
        return self.reasons

    def load_state_dict(self, state):
        self.reasons = state


class Run:
    """Windows of 3 with unequal weights. `faults` maps a micro-batch to `"gradient"` or `"loss"`."""

    def __init__(
        self,
        mode="fp32",
        engine="torch",
        *,
        seed=0,
        optimizer=lambda model: AdamW(model.parameters(), lr=0.02),
        scheduler=lambda optimizer: CosineAnnealingLR(optimizer, 20),
        faults=None,
        model=None,
        **options,
    ):
        self.model = mlp(mode, seed) if model is None else model
        made = optimizer(self.model)
        self.optimizers = made if isinstance(made, list) else [made]
        self.optimizer = self.optimizers[0]
        self.scheduler = scheduler(self.optimizer) if scheduler else None
        self.clip, self.ema, self.hook = AdaptiveClip(warmup=2, z_threshold=0.5), EMA(0.8), CountSkips()
        self.faults, self.results = faults or {}, {}
        self.hooks = options.pop("hooks", [self.ema, self.hook])
        defaults = {"accumulation_steps": 3, "clip": self.clip, "hooks": self.hooks}
        if mode.startswith("fp16"):
            defaults["loss_scale"] = LossScale(init_scale=64.0, growth_interval=2)
        self.step = make_step(
            made, self.model, mode=mode, engine=engine, scheduler=self.scheduler, **defaults | options
        )

    def loss(self, index):
        loss = mlp_loss(self.step, self.model, index)
        if self.faults.get(index) == "gradient":
            return poisoned(loss, self.model[0].weight)
        return loss * math.nan if self.faults.get(index) == "loss" else loss

    def train(self, start, stop):
        for index in range(start, stop):
            result = self.step(self.loss(index), weight=(2, 5, 3, 1)[index % 4])
            self.results[index] = [result.reason, result.loss, result.grad_norm, result.loss_scale, result.clipped]
        return self

    def save(self):
        return through_a_file({"model": self.model.state_dict(), "step": self.step.state_dict()})

    def load(self, saved, order=("model", "step")):
        for name in order:
            getattr(self, name).load_state_dict(saved[name])
        return self

    def observed(self):
        step = self.step
        return copy.deepcopy(
            {
                "model": dict(self.model.state_dict()),
                "masters": weights(step),
                "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
                "scheduled": self.scheduler and self.scheduler.last_epoch,
                "clip": self.clip.state_dict(),
                "ema": self.ema.state_dict() if step.updates and self.ema in self.hooks else None,
                "hook": self.hook.state_dict(),
                "counters": [step.updates, step.skips, step.pending, step.pending_weight, step.loss_scale],
            }
        )
