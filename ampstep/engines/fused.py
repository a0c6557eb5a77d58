"""What the engines with kernels of their own share: deciding what they cover, and keeping their tables current."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ampstep.core import layout, torch_internals
from ampstep.core.gradients import Gradients
from ampstep.core.layout import LayoutGuard
from ampstep.core.parameters import Slot
from ampstep.engines import rules
from ampstep.engines.base import Measured, Merge, Update
from ampstep.engines.plan import FRESH, Plan, Variant, group_rules, variant_of
from ampstep.engines.tables import KINDS


@dataclass(eq=False, slots=True)
class Shapes:
    """A list of dense tensors without their addresses. An engine keeps what it derives from it in `launch_data`."""

    alike: LayoutGuard
    sizes: list[int]
    kinds: list[int]
    device: torch.device
    launch_data: Any = None
    partners_alike: LayoutGuard | None = None
    """For a merge: the fp32 tensors that were found to go with these."""


class FusedEngine(ABC):
    """A subclass supplies the kernels. See docs/architecture.md."""

    name: str
    decides_on_device = False

    def __init__(self) -> None:
        self._shapes: dict[object, Shapes] = {}
        self._plan: Plan | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy of the tables would point into the original's tensors.
        return type(self), ()

    @abstractmethod
    def _why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernels cannot run on tensors of this device and dtype, if they cannot."""

    @abstractmethod
    def _measure(self, shapes: Shapes, addresses: list[int], peaks: bool) -> Measured:
        """As `torch_engine.measure`."""

    @abstractmethod
    def _merge(self, how: Merge, shapes: Shapes, wide: list[int], narrow: list[int]) -> None:
        """As `torch_engine.merge`. `shapes` describes the narrow tensors, which are all of one kind."""

    @abstractmethod
    def _apply(self, plan: Plan, options: list[float]) -> None:
        """The second pass, which also counts Adam's steps."""

    def _compile(self, variants: set[Variant]) -> None:  # noqa: B027
        """A chance to compile, and to fail, before anything is written."""

    def _guard(self, plan: Plan, options: list[float], squares: Tensor, guard: "Guard") -> list[float] | None:
        """With `decides_on_device`: see `run_guarded`."""
        raise NotImplementedError

    def tensor_obstacle(self, name: str, tensor: Tensor, device: torch.device) -> str | None:
        if type(tensor) not in (Tensor, nn.Parameter):
            return f"{name} is a {type(tensor).__name__}, a subclass of Tensor"
        if tensor.layout is not torch.strided:
            return f"{name} is sparse"
        if tensor.dtype not in KINDS:
            return f"{name} is {tensor.dtype}"
        if tensor.device != device:
            return "the parameters are on several devices"
        if not layout.is_dense(tensor) or tensor.is_neg():
            return f"{name} is a strided view"
        return self._why_unsupported_hardware(tensor.device, tensor.dtype)

    def slots_obstacle(self, slots: Sequence[Slot]) -> str | None:
        spans = []
        for slot in slots:
            weight = torch_internals.local(slot.parameter)
            if obstacle := self.tensor_obstacle(slot.name, weight, torch_internals.local(slots[0].parameter).device):
                return obstacle
            if weight.numel():
                spans.append((weight.data_ptr(), weight.data_ptr() + weight.nbytes, slot.name))
        spans.sort()
        for (_, end, first), (start, _, second) in zip(spans, spans[1:], strict=False):  # noqa: RUF007
            if start < end:
                return f"{first} and {second} share memory"
        return None

    def _shapes_of(self, purpose: object, tensors: Sequence[Tensor]) -> Shapes | None:
        known = self._shapes.get(purpose)
        if known is None or not known.alike.holds_for(tensors):
            device = tensors[0].device
            if any(self.tensor_obstacle("", tensor, device) for tensor in tensors):
                return None
            sizes, kinds = [tensor.numel() for tensor in tensors], [KINDS[tensor.dtype] for tensor in tensors]
            known = self._shapes[purpose] = Shapes(LayoutGuard(tensors), sizes, kinds, device)
        return known

    def _describe(self, gradients: Gradients) -> tuple[Shapes, list[int]] | None:
        if gradients.described is None:
            if (shapes := self._shapes_of("gradients", gradients.tensors)) is None:
                return None
            gradients.described = shapes, layout.pointers(gradients.tensors)
        described: tuple[Shapes, list[int]] = gradients.described
        return described

    def measure(self, gradients: Gradients, peaks: bool) -> Measured | None:
        """The first pass, or `None` if these tensors are not covered."""
        described = self._describe(gradients)
        return None if described is None else self._measure(*described, peaks)

    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> bool:
        """Returns false, having done nothing, if these tensors are not covered. The wide ones are the step's own."""
        shapes = self._shapes_of(how, narrow)
        if shapes is None or len(set(shapes.kinds)) > 1:
            return False
        if shapes.partners_alike is None or not shapes.partners_alike.holds_for(wide):
            if {(tensor.dtype, tensor.device) for tensor in wide} != {(torch.float32, shapes.device)}:
                return False
            if not all(map(layout.same_order, wide, narrow)):
                return False
            shapes.partners_alike = LayoutGuard(wide)
        self._merge(how, shapes, layout.pointers(wide), layout.pointers(narrow))
        return True

    def prepare(self, update: Update, refresh_masters: Callable[[Sequence[Slot]], None]) -> str | None:
        """Gets ready for `run` without changing weights or state. Returns why it cannot, if it cannot."""
        gradients = update.gradients
        described = self._describe(gradients)
        if described is not None and self._plan is not None and self._plan.is_current(update, described[0].alike):
            return None
        self._plan = None
        refresh_masters(gradients.slots)
        if obstacle := self.slots_obstacle(gradients.slots):
            return obstacle
        rule = group_rules(update.parameters)
        for index, slot in enumerate(gradients.slots):
            target, gradient = torch_internals.local(slot.target), gradients.tensors[index]
            if gradient.layout is not torch.strided:
                return f"the gradient of {slot.name} is sparse"
            if (gradient.shape, gradient.device) != (target.shape, target.device):
                return f"{slot.name} changed its shape or device while a window was open"
            if obstacle := rules.state_obstacle(update.parameters, slot, rule[slot.group]):
                return obstacle
            if not layout.same_order(gradient, target) or gradient.dtype not in (target.dtype, slot.parameter.dtype):
                gradients.tensors[index] = torch.empty_like(target).copy_(gradient)
        gradients.described = None
        if self._describe(gradients) is None:
            return "a gradient is not a plain tensor"
        self._compile(
            {variant_of(s, g, rule[s.group]) for s, g in zip(gradients.slots, gradients.tensors, strict=True)}
        )
        return None

    def run(self, update: Update) -> None:
        """The second pass. `prepare` must have just passed."""
        plan = self._current_plan(update)
        self._apply(plan, rules.options(update))
        self._finish(plan, update)

    def can_guard(self) -> bool:
        """After `prepare`: whether `run_guarded` may be used. A first update may not, since a skip creates no state."""
        return self.decides_on_device and self._plan is not None

    def run_guarded(self, update: Update, guard: "Guard") -> list[float] | None:
        """Queues both passes, with the clip factor and the decision left to the device, and then reads once.

        Returns the sums of squares followed by `guard.loss_sum`, or `None` if one of them was not finite and nothing
        was changed.
        """
        plan = self._current_plan(update)
        shapes, addresses = update.gradients.described
        squares = self._measure(shapes, addresses, False)
        assert isinstance(squares, Tensor)
        values = self._guard(plan, rules.options(update), squares, guard)
        if values is not None:
            self._finish(plan, update)
        return values

    def _current_plan(self, update: Update) -> Plan:
        shapes, addresses = update.gradients.described
        if self._plan is None:
            self._plan = Plan(update, shapes.alike)
        self._plan.set_gradients(*addresses)
        return self._plan

    def _finish(self, plan: Plan, update: Update) -> None:
        if plan.has_fresh:
            plan.table[FRESH], plan.has_fresh = 0, False
        # Autograd must notice that weights it has saved were overwritten.
        torch.autograd.graph.increment_version(plan.weights)
        for optimizer in update.parameters.optimizers:
            torch_internals.mark_stepped(optimizer)


@dataclass(slots=True)
class Guard:
    """What a device needs to decide by itself. `Update.factors` then holds only `unscale`."""

    loss_sum: Tensor
    unscale: float
    max_norm: float
    """Infinite when there is no clipping."""
    per_group: bool
