"""A step beside torch's own optimizer in float64. Both get the same gradients, and are compared after each update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep import Compact, LossScale, OptimizerStep, StepResult

MakeOptimizer = Callable[[list[Tensor]], Optimizer]

MAX_NORM = 3.0
# A long sum of squares in fp32 comes to a fifth of this. A rounding to 16 bits is ten times as much, or more.
_TOLERANCE = 3e-5
# The distance between neighbouring values of a compact format, at most, relative to their size.
_STEPS = {32: 0.0, 24: 2.0**-15, 16: 2.0**-7, 8: 2.0**-3}


class Mismatch(Exception):
    """The step has done something else than it should."""


@dataclass(frozen=True)
class Setup:
    device: torch.device
    engine: str
    mode: str
    storage: Compact | None = None
    offload: Literal["state", "all"] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return {"fp16-master": torch.float16, "bf16-master": torch.bfloat16}.get(self.mode, torch.float32)

    def step(self, optimizer: Optimizer, model: nn.Module, max_norm: float) -> OptimizerStep:
        return OptimizerStep(
            optimizer,
            model,
            precision=self.mode,
            engine=self.engine,
            loss_scale=LossScale(64.0) if self.mode.startswith("fp16") else None,
            accumulation_steps=None,
            max_grad_norm=max_norm,
            storage=self.storage,
            offload=self.offload,
        )


class Slopes(nn.Module):
    """A model whose output is a loss, and whose inputs are the gradients that this loss gives its weights."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(nn.Parameter, weights))

    def forward(self, *slopes: Tensor) -> Tensor:
        return torch.stack(
            [(each.float() * slope).sum() for each, slope in zip(self.weights, slopes, strict=True)]
        ).sum()


class Trial:
    """A step and its float64 reference. `weights` become the model's parameters without being copied."""

    def __init__(self, setup: Setup, weights: Sequence[Tensor], make_optimizer: MakeOptimizer) -> None:
        self.setup, self.model = setup, Slopes(weights)
        self.parameters: list[Tensor] = list(self.model.parameters())
        self.optimizer = make_optimizer(self.parameters)
        self.step = setup.step(self.optimizer, self.model, MAX_NORM)
        # Not every device has float64.
        self._home = setup.device if setup.device.type == "cuda" else torch.device("cpu")
        self.exact = [self._doubled(each).requires_grad_() for each in self.parameters]
        self._reference = make_optimizer(self.exact)
        self._window: list[tuple[float, list[Tensor]]] = []

    def _doubled(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._home).double()

    def draw(self, size: float = 1.0) -> list[Tensor]:
        """Random gradients that 16 bits hold exactly. An element keeps its sign, so that sums do not cancel."""
        return [
            torch.randint(1, 64, each.shape, device=each.device) * (size / 64) * _signs(each)
            for each in self.parameters
        ]

    def feed(self, slopes: list[Tensor], weight: float = 1.0) -> None:
        self.step(self.model(*slopes), weight=weight)
        self._window.append((weight, slopes))

    def update(self, weights: Sequence[float] = (1.0,), size: float = 1.0) -> None:
        for weight in weights:
            self.feed(self.draw(size), weight)
        self.close()

    def close(self) -> None:
        result, total = self.step.flush(), sum(weight for weight, _ in self._window)
        for index, each in enumerate(self.exact):
            each.grad = torch.zeros_like(each)
            for weight, slopes in self._window:
                each.grad.add_(self._doubled(slopes[index]), alpha=weight / total)
        self._window = []
        norm = float(nn.utils.clip_grad_norm_(self.exact, MAX_NORM, foreach=False))
        self._reference.step()
        require(result.updated, f"a finite window was skipped as {result.reason}")
        require(
            math.isclose(result.grad_norm or 0, norm, rel_tol=_TOLERANCE), f"the norm is {result.grad_norm}, not {norm}"
        )
        require(self.step.engine == self.setup.engine, f"the {self.step.engine} engine made the update")
        if self.setup.storage is None:
            self._compare()
        else:
            self._compare_compact(self.setup.storage)

    def skip(self, loss: Tensor) -> StepResult:
        before = self.bits()
        self.step(loss)
        result = self.step.flush()
        require(result.skipped, "a window that is not finite was applied")
        require(all(map(torch.equal, before, self.bits())), "a skip changed weights or optimizer state")
        return result

    def bits(self) -> list[Tensor]:
        """Copies of the weights, the masters and the optimizer's state."""
        state = [value for each in self.parameters for value in self._state_of(self.optimizer, each).values()]
        weights = [each.detach().clone() for each in (*self.parameters, *state)]
        with self.step.fp32_weights():
            return weights + [each.detach().clone() for each in self.parameters]

    @staticmethod
    def _state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
        return {key: value for key, value in sorted(optimizer.state.get(parameter, {}).items()) if value is not None}

    def _compare(self) -> None:
        # The weights are copied first, since asking for the masters would mend those that a kernel got wrong.
        seen = [each.detach().clone() for each in self.parameters]
        rows = zip(self.parameters, seen, self.step.named_parameters(), self.exact, strict=True)
        for parameter, weight, (_, master), exact in rows:
            name = f"a tensor of shape {tuple(weight.shape)}"
            require(torch.equal(weight, master.to(weight.dtype)), f"{name} is not its master's rounding")
            self._require_close(master, exact, name)
            state, expected = self._state_of(self.optimizer, parameter), self._state_of(self._reference, exact)
            require(state.keys() == expected.keys(), f"{name} has the state {list(state)}, not {list(expected)}")
            for key, value in state.items():
                self._require_close(value, expected[key], f"{key} of {name}")

    @torch.no_grad()
    def _compare_compact(self, storage: Compact) -> None:
        """Compares with the reference, and then gives it the rounded values so that errors do not add up."""
        states = self.optimizer.state_dict()["state"]
        steps = [_STEPS[storage.master_bits] * (each.dtype is torch.bfloat16) for each in self.parameters]
        with self.step.fp32_weights():
            for index, (master, exact) in enumerate(zip(self.parameters, self.exact, strict=True)):
                name, expected = f"a tensor of shape {tuple(master.shape)}", self._reference.state[exact]
                self._require_close(master, exact, f"{name} under {storage}", steps[index])
                exact.copy_(master)
                for key, value in ((key, states[index][key]) for key in expected):
                    step = 0.0 if key == "step" else _STEPS[storage.state_bits]
                    self._require_close(value, expected[key], f"{key} of {name} under {storage}", step)
                    expected[key].copy_(value)

    def _require_close(self, found: Tensor, expected: Tensor, name: str, step: float = 0.0) -> None:
        """Requires `found` to be within one `step` of a compact format from `expected`, and right on average."""
        if found.numel():
            expected = self._doubled(expected)
            errors = (self._doubled(found) - expected) / expected.abs().max().clamp(min=1e-30)
            error, bias = float(errors.abs().max()), abs(float((errors * expected.sign()).mean()))
            require(error <= _TOLERANCE + step, f"{name} is off by {error:.1e} of its size")
            # The bound is six standard deviations of the mean error of stochastic rounding.
            require(bias <= _TOLERANCE + 3 * step / found.numel() ** 0.5, f"{name} is biased by {bias:.1e} of its size")


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Mismatch(otherwise)


def _signs(like: Tensor) -> Tensor:
    return (torch.arange(like.numel(), device=like.device) % 3 == 0).view(like.shape) * 2.0 - 1
