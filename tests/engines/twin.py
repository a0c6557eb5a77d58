"""A step and its float64 twin, made of plain torch, that are fed the same gradients and compared after each update."""

import math

import pytest
import torch
from torch import nn

from ampstep import ClipNorm, ClipValue
from tests.support import gradient, make_step, parameter, weights


def random_parameters(mode, shapes=((3, 5), (7,), (2, 2))):
    return [parameter(torch.randn(shape), mode) for shape in shapes]


def exact_gradient(like):
    """Positive values that 16 bits hold exactly, at a loss scale too, so that no mode has an excuse to differ."""
    return torch.randint(1, 64, like.shape) / 16


def serves(engine, kind):
    """torch has no fused RMSprop, and its older releases have no fused Adagrad for CUDA."""
    if engine != "torch-fused" or kind not in (torch.optim.RMSprop, torch.optim.Adagrad):
        return True
    key = torch.get_default_device().type.upper()
    return kind is torch.optim.Adagrad and torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adagrad_", key)


def skip_unless_served(engine, kind):
    if not serves(engine, kind):
        pytest.skip(f"torch has no fused {kind.__name__} here")


class Twin:
    """`make_optimizer` takes a list of parameters. `options` are the step's."""

    def __init__(self, parameters, make_optimizer, mode, engine, **options):
        self.parameters, self.optimizer = parameters, make_optimizer(parameters)
        self.doubles = [nn.Parameter(p.detach().double().contiguous()) for p in parameters]
        self.reference = make_optimizer(self.doubles)
        for group in self.reference.param_groups:
            group.update(fused=None, foreach=False, capturable=False, lr=float(group["lr"]))
        self.mode, self.options = mode, options
        self.use(engine)

    def use(self, engine):
        """Goes on with a new step on the same optimizer."""
        skip_unless_served(engine, type(self.optimizer))
        self.engine = engine
        self.step = make_step(self.optimizer, mode=self.mode, engine=engine, accumulation_steps=None, **self.options)

    def loss(self, gradients):
        return sum(gradient(p, g) for p, g in zip(self.parameters, gradients, strict=True) if g is not None)

    def update(self, shares=(1,), idle=(), size=1.0):
        """One window, with a micro-batch of each weight in `shares`. The parameters at `idle` get no gradient."""
        # One sign for a whole window: a sum that cancels would leave Adam only rounding errors to go by.
        signs = [size * (2 * torch.randint(2, p.shape) - 1) for p in self.parameters]
        sums = [torch.zeros_like(double) for double in self.doubles]
        for share in shares:
            gradients = [None if index in idle else sign * exact_gradient(sign) for index, sign in enumerate(signs)]
            self.step(self.loss(gradients), weight=share)
            sums = [None if g is None else total + share * g.double() for total, g in zip(sums, gradients, strict=True)]
        result = self.step.flush()
        norm, clipped = self._update_reference([None if total is None else total / sum(shares) for total in sums])
        assert result.updated and result.clipped == clipped
        assert result.grad_norm == pytest.approx(norm, rel=2e-6)
        assert self.engine in ("auto", self.step.engine)
        self.compare()

    @torch.no_grad()
    def _update_reference(self, gradients):
        for double, g in zip(self.doubles, gradients, strict=True):
            double.grad = None if g is None else g.clone()
        groups = [[p for p in group["params"] if p.grad is not None] for group in self.reference.param_groups]
        used, clip = [p for group in groups for p in group], self.options.get("clip")
        if isinstance(clip, ClipNorm):
            for members in groups if clip.per_group else [used]:
                nn.utils.clip_grad_norm_(members, clip.max_norm, clip.norm_type)
        elif isinstance(clip, ClipValue):
            nn.utils.clip_grad_value_(used, clip.limit)
        elif clip is not None:
            clip(used)
        pairs = [(double.grad, g) for double, g in zip(self.doubles, gradients, strict=True) if g is not None]
        clipped = not all(torch.equal(*pair) for pair in pairs)

        decay, exempt = self.options.get("weight_decay"), self.options.get("no_decay", lambda name, p: False)
        rates = [group["weight_decay"] for group in self.reference.param_groups]
        for group, members in zip(self.reference.param_groups, groups, strict=True) if decay is not None else ():
            for p in members:
                if not exempt("", p):
                    p.mul_(1 - group["lr"] * (group["weight_decay"] if decay == "decouple" else decay))
            group["weight_decay"] = 0
        self.reference.step()
        for group, rate in zip(self.reference.param_groups, rates, strict=True):
            group["weight_decay"] = rate
        return math.sqrt(sum(g.square().sum().item() for _, g in pairs)), clipped

    def compare(self):
        # CUDA's fused Adam rounds its betas to fp32, which moves `1 - 0.999` by 1.3 parts in 100,000.
        rtol = 3e-5 if self.parameters[0].is_cuda else 1e-5
        # Copied first: asking for the masters would mend them from weights that a kernel got wrong.
        seen = [p.detach().clone() for p in self.parameters]
        for p, weight, master, double in zip(self.parameters, seen, weights(self.step), self.doubles, strict=True):
            assert master.dtype is torch.float32 and torch.equal(weight, master.to(p.dtype))
            torch.testing.assert_close(master.double(), double.detach(), rtol=2e-6, atol=2e-6)
            state, expected = _tensors(self.optimizer.state.get(p, {})), _tensors(self.reference.state.get(double, {}))
            assert state.keys() == expected.keys()
            for key, value in state.items():
                assert value.dtype is torch.float32
                torch.testing.assert_close(value.double().cpu(), expected[key].double().cpu(), rtol=rtol, atol=1e-6)


def _tensors(state):
    return {key: value for key, value in state.items() if value is not None}
