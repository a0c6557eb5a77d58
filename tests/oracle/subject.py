"""The real model, optimizers and step of a recipe, built through the public interface only."""

import functools

import torch
from torch import nn

from ampstep import EMA, ClipNorm, ClipValue, Compact, Hook, LossScale, OptimizerStep, biases_and_norms
from tests.oracle.recipes import SECOND_STEPS, SHAPES, SPARES
from tests.oracle.storage import decoded

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FLAGS = {"single": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
EMA_DECAY = 0.75
SECOND_RATE = 0.003


class InjectedError(Exception):
    pass


class Probe:
    """What the hooks saw in the last call, and the place where the next call is to fail."""

    def __init__(self):
        self.seen = {}
        self.fail_in = None

    def visit(self, place, what=None):
        if place == self.fail_in:
            raise InjectedError(place)
        assert place not in self.seen, f"{place} was called twice"
        self.seen[place] = what


class ProbingHook(Hook):
    def __init__(self, probe):
        self.probe = probe


class BackwardInHalves(ProbingHook):
    def on_backward(self, step, loss, backward_called):
        if backward_called:
            self.probe.visit("backward")
            return False
        step.backward(loss * 0.5, retain_graph=True)
        self.probe.visit("backward")
        step.backward(loss * 0.5)
        return True


class Watch(ProbingHook):
    def before_update(self, step):
        self.probe.visit("watch", {name: p.grad.clone() for name, p in step.named_parameters() if p.grad is not None})


class Edit(ProbingHook):
    def before_update(self, step):
        for index, (_, p) in enumerate(step.named_parameters()):
            if p.grad is not None:
                p.grad = p.grad * -0.5 if index % 2 else p.grad.mul_(-0.5)
        self.probe.visit("edit")


class Norms(ProbingHook):
    def log_grad_norm(self, step, norms):
        self.probe.visit("norms", dict(norms))


class After(ProbingHook):
    def after_update(self, step, result):
        self.probe.visit("after")

    def on_skip(self, step, result):
        self.probe.visit("skip")


HOOKS = {"backward": BackwardInHalves, "watch": Watch, "edit": Edit, "norms": Norms, "after": After}


class Subject:
    def __init__(self, recipe, engine, values, frozen, added_groups=(), add_before_step=False, aliased=True):
        self.recipe, self.engine = recipe, engine
        self.probe = Probe()
        self.storage = recipe.compact and Compact(*recipe.compact, recipe.grad_bits)
        self.model = nn.Module()
        for name, value in values.items():
            tensor = torch.tensor(value, dtype=DTYPES[recipe.storage(name)])
            if name == "kernel":
                tensor = tensor.contiguous(memory_format=torch.channels_last)
            if name == "alias" and aliased:
                tensor = self.model.matrix.detach().t() if recipe.alias == "transposed" else self.model.matrix.detach()
            self.model.register_parameter(name, nn.Parameter(tensor, requires_grad=name not in frozen))
        self.parameters = dict(self.model.named_parameters())
        self.model.register_parameter("tied", self.model.matrix)

        self.optimizers, self.owner, self.groups = [], {}, []
        for spec in recipe.optimizers:
            groups = [self._group(spec, names, options) for names, options in spec.groups]
            flags = FLAGS.get(spec.implementation, {})
            if spec.initial_sum:
                flags = {**flags, "initial_accumulator_value": spec.initial_sum}
            optimizer = self._optimizer(spec.kind, groups, flags)
            self.groups += [(optimizer, index) for index in range(len(groups))]
            self.owner.update({name: optimizer for names, _ in spec.groups for name in names})
            self.optimizers.append(optimizer)
        if "optimizer" in recipe.hooks:
            self.optimizers[0].register_step_pre_hook(lambda *_: self.probe.visit("optimizer"))
        schedulers = self._schedulers()
        for group in added_groups if add_before_step else ():
            self.add_group(*group)

        self.ema = EMA(EMA_DECAY) if "ema" in recipe.hooks else None
        self.loss_scale = self._loss_scale()
        self.step = self._step(schedulers)
        for group in () if add_before_step else added_groups:
            self.add_group(*group)

    def _optimizer(self, kind, groups, flags):
        return getattr(torch.optim, kind)(groups, **flags)

    def _step(self, schedulers):
        recipe = self.recipe
        return OptimizerStep(
            self.optimizers if len(self.optimizers) > 1 else self.optimizers[0],
            self.model,
            precision=recipe.mode,
            loss_scale=self.loss_scale,
            accumulation_steps=recipe.accumulation_steps,
            weight_decay=recipe.weight_decay,
            no_decay=biases_and_norms if recipe.no_decay else None,
            scheduler=schedulers,
            hooks=[self.ema] if self.ema else [HOOKS[name](self.probe) for name in recipe.hooks if name in HOOKS],
            on_nonfinite=recipe.on_nonfinite,
            max_consecutive_skips=recipe.max_consecutive_skips,
            on_stray_grad=recipe.on_stray_grad,
            engine=self.engine,
            storage=self.storage,
            **self._clip(),
        )

    @functools.cached_property
    def second_step(self):
        """It has no state but its masters, and is built when it is first used."""
        optimizer = torch.optim.SGD([self.parameters[name] for name in SECOND_STEPS], lr=SECOND_RATE)
        return OptimizerStep(
            optimizer,
            precision=self.recipe.mode,
            loss_scale=1.0,
            engine=self.recipe.second_step,
            on_stray_grad="drop",
            storage=self.recipe.compact and Compact(*self.recipe.compact),  # Its sums are fp32.
        )

    def param_groups(self):
        """In the order in which they were made. Loading a state replaces the dicts."""
        return [optimizer.param_groups[index] for optimizer, index in self.groups]

    def state(self, name):
        state = self.owner[name].state.get(self.parameters[name], {}) if name in self.owner else {}
        return {key: value for key, value in state.items() if value is not None}

    def state_values(self, name):
        """With 8-bit codes as the values that they stand for."""
        state = self.state(name)
        for key in [key.removesuffix("_codes") for key in state if key.endswith("_codes")]:
            codes, scales = state.pop(f"{key}_codes"), state.pop(f"{key}_scales")
            if key not in state:
                state[key] = decoded(codes, scales)
        return state

    def masters(self):
        if self.storage is None or self.recipe.mode != "bf16-master":
            return dict(self.step.named_parameters())
        with self.step.fp32_weights():
            return {name: self.parameters[name].detach() for name in self.owner}

    def add_group(self, name, options):
        optimizer = self.optimizers[0]
        optimizer.add_param_group(self._group(self.recipe.optimizers[0], [name], options))
        self.groups.append((optimizer, len(optimizer.param_groups) - 1))
        self.owner[name] = optimizer

    def loss_terms(self, gradients):
        """Losses whose gradients are the given ones, and pass through the mode's format as under autocast."""
        dtype = DTYPES[self.recipe.compute]
        return [
            (self.parameters[name].to(dtype).float() * torch.tensor(g, dtype=torch.float32)).sum()
            for name, g in gradients.items()
        ]

    def _group(self, spec, names, options):
        lr = torch.tensor(options["lr"], device="cpu") if spec.implementation == "tensor_lr" else options["lr"]
        foreach = {"foreach": False} if spec.implementation == "tensor_lr" else {}
        return {**options, **foreach, "lr": lr, "params": [self.parameters[name] for name in names]}

    def _schedulers(self):
        if self.recipe.scheduler == "exponential":
            return [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in self.optimizers]
        return self._set_rates if self.recipe.scheduler == "function" else None

    def _set_rates(self, updates):
        for group in self.param_groups():
            set_option(group, "lr", 0.1 / (1 + updates))

    def _loss_scale(self):
        kind, settings = self.recipe.scale_kind, self.recipe.scale_settings
        if kind in ("scaler", "disabled"):
            return torch.amp.GradScaler(self.model.matrix.device.type, enabled=kind == "scaler", **settings)
        return LossScale(**settings) if kind == "dynamic" else settings.get("init_scale")

    def _clip(self):
        kind, limit, order = self.recipe.clip
        if kind in (None, "max_grad_norm"):
            return {"max_grad_norm": limit}
        if kind in ("norm", "per_group"):
            return {"clip": ClipNorm(limit, order, per_group=kind == "per_group")}
        return {"clip": ClipValue(limit) if kind == "value" else self._clamp}

    def _clamp(self, parameters):
        for p in parameters:
            if p.grad is not None:
                p.grad.clamp_(-self.recipe.clip[1], self.recipe.clip[1])
        self.probe.visit("clip")


def set_option(group, key, value):
    if isinstance(group[key], torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


def shapes(recipe):
    names = {name for spec in recipe.optimizers for names, _ in spec.groups for name in names}
    alias = {"alias": SHAPES["matrix"][:: -1 if recipe.alias == "transposed" else 1]} if recipe.alias else {}
    return {**{name: shape for name, shape in SHAPES.items() if name in names}, **alias, **SPARES}
