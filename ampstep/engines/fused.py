"""What the engines that stand in for `optimizer.step()` share: what they cover, and keeping their plans current."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.compat.torch_internals import local
from ampstep.engines import optimizer_state
from ampstep.engines.base import Update
from ampstep.engines.plan import FRESH, Plan, Variant, formulas_of
from ampstep.engines.rules.base import Rule
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Forecast, NormLimit
from ampstep.storage.conversions import Conversion
from ampstep.storage.sums import KIND_WITH, Addition, decoded, is_coded
from ampstep.tensors import layout
from ampstep.tensors.layout import LayoutGuard
from ampstep.tensors.merging import Merge
from ampstep.tensors.tables import KINDS
from ampstep.tensors.transfers import Measured
from ampstep.weights.parameters import ParameterSet, Slot, sharing_memory


@dataclass(eq=False, slots=True)
class Shapes:
    """The layouts of a list of dense tensors. An engine caches what it derives from them in `launch_data`."""

    guard: LayoutGuard
    sizes: list[int]
    kinds: list[int]
    device: torch.device
    launch_data: Any = None
    partner_guard: LayoutGuard | None = None
    """In a merge, the guard of the fp32 tensors that were last found to match these layouts."""


class FusedEngine(ABC):
    """An engine that runs the rules in fused kernels, which a subclass supplies.

    Each `Update` that it is given concerns one optimizer, which has a rule.
    """

    name: str
    writes_gradients = False
    """Whether the update's kernels edit fp32 gradients in place."""
    is_compact = True
    """Whether its kernels load and store the compact formats."""
    bears_huge_norms = True
    has_trial = False
    """Whether its methods try each new kernel first, and so may raise `TrialFailed`."""

    def __init__(self) -> None:
        self._shapes: dict[object, Shapes] = {}
        self._plans: dict[Optimizer, Plan] = {}

    @abstractmethod
    def why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernels cannot run on tensors of this device and dtype, if they cannot."""

    def why_unsupported_rule(self, rule: Rule, device: torch.device) -> str | None:
        return None

    def decides_on(self, device: torch.device) -> bool:
        """Whether this engine implements `can_decide` and `decide_and_apply` on `device`."""
        return False

    @abstractmethod
    def measure(self, gradients: Gradients, peaks: bool) -> Measured | None:
        """Each gradient's sum of squares, then with `peaks` its largest magnitude. `None` if the kernels do not fit."""

    @abstractmethod
    def _merge(self, how: Merge, shapes: Shapes, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        """Merges each 16-bit tensor into its fp32 one. `shapes` describes the 16-bit ones, which have one dtype."""

    def _add(self, addition: Addition, shapes: Shapes) -> None:
        """Runs `addition`, whose sums `shapes` describes. Only an engine that `is_compact` needs this."""
        raise NotImplementedError

    def _convert(self, conversion: Conversion, shapes: Shapes) -> None:
        """Runs `conversion`, whose fp32 tensors `shapes` describes. Only an engine that `is_compact` needs this."""
        raise NotImplementedError

    def _compile(self, variants: set[Variant], device: torch.device) -> None:
        """Compiles the kernels for `variants`, so that a failure comes before anything is written."""

    @abstractmethod
    def _apply(self, plan: Plan, update: Update) -> None:
        """Runs or queues the kernels that update the weights and the optimizer's state."""

    def _finish(self, plan: Plan) -> None:
        """Does what had to wait until the update was certain, such as advancing the step counts on the host."""

    def can_decide(self, forecast: Forecast, limit: NormLimit) -> bool:
        return False

    def decide_and_apply(
        self, parts: Sequence[Update], forecast: Forecast, limit: NormLimit
    ) -> tuple[list[float], bool]:
        """Queues the decision, the read and the update, in that order, and waits for the read alone.

        Returns the forecast's numbers, and whether the device applies the update. Each of `parts` has a current plan,
        and its factors do not include clipping yet.
        """
        raise NotImplementedError

    def forget_weights(self) -> None:
        """Drops what the engine remembers of the weights, because a checkpoint's are about to replace them."""

    # These methods decide which tensors the kernels can take.

    def why_unsupported_tensor(self, name: str, tensor: Tensor, device: torch.device) -> str | None:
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
        return self.why_unsupported_hardware(tensor.device, tensor.dtype)

    def why_unsupported_weights(self, slots: Sequence[Slot], parameters: ParameterSet) -> str | None:
        for slot in slots:
            if why := self.why_unsupported_tensor(slot.name, local(slot.parameter), local(slots[0].parameter).device):
                return why
        # Updates of one piece of memory must come one after the other, in the optimizers' order.
        shared = sharing_memory(parameters, slots)
        return f"{shared[0][0].name} and {shared[0][1].name} share memory" if shared else None

    def _shapes_of(self, purpose: object, tensors: Sequence[Tensor]) -> Shapes | None:
        known = self._shapes.get(purpose)
        if known is None or not known.guard.holds_for(tensors):
            device = tensors[0].device
            if any(self.why_unsupported_tensor("", tensor, device) for tensor in tensors):
                return None
            sizes, kinds = [tensor.numel() for tensor in tensors], [KINDS[tensor.dtype] for tensor in tensors]
            known = self._shapes[purpose] = Shapes(LayoutGuard(tensors), sizes, kinds, device)
        return known

    def _describe(self, purpose: object, gradients: Gradients) -> tuple[Shapes, list[int]] | None:
        if gradients.described is None:
            if (shapes := self._shapes_of(purpose, gradients.tensors)) is None:
                return None
            gradients.described = shapes, layout.pointers(gradients.tensors)
        described: tuple[Shapes, list[int]] = gradients.described
        return described

    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor], batch: object = None) -> bool:
        """Merges 16-bit tensors into the step's own fp32 ones. Returns false, having done nothing, if no kernel fits.

        `batch` tells apart lists that come in turns, so that the tables for each can be kept.
        """
        shapes = self._shapes_of((how, batch), narrow)
        if shapes is None or len(set(shapes.kinds)) > 1 or (is_coded(narrow[0]) and not self.is_compact):
            return False
        if shapes.partner_guard is None or not shapes.partner_guard.holds_for(wide):
            if {(tensor.dtype, tensor.device) for tensor in wide} != {(torch.float32, shapes.device)}:
                return False
            if not all(map(layout.same_order, wide, narrow)):
                return False
            shapes.partner_guard = LayoutGuard(wide)
        self._merge(how, shapes, wide, narrow)
        return True

    def add(self, addition: Addition, batch: object = None) -> bool:
        """Adds gradients to compact sums. Returns false, having done nothing, if no kernel fits."""
        sums, gradients = addition.sums, addition.gradients
        if not self.is_compact or (shapes := self._shapes_of((addition.variant, batch), sums)) is None:
            return False
        if gradients and self.why_unsupported_hardware(shapes.device, gradients[0].dtype):
            return False
        self._add(addition, shapes)
        return True

    def convert(self, conversion: Conversion, batch: object = None) -> bool:
        """Widens or narrows compact tensors. Returns false, having done nothing, if no kernel fits."""
        if not self.is_compact or (shapes := self._shapes_of(("convert", batch), conversion.wide)) is None:
            return False
        self._convert(conversion, shapes)
        return True

    # An update calls `is_ready` or `prepare`, then `apply`, and then `finish` if the update was applied.

    def is_ready(self, update: Update) -> bool:
        """Whether the last update's plan still holds. If not, it is dropped."""
        (optimizer,) = update.optimizers
        plan, described = self._plans.get(optimizer), self._describe(optimizer, update.gradients)
        if plan is not None and described is not None and plan.is_current(update, described[0].guard):
            return True
        self._plans.pop(optimizer, None)
        return False

    def prepare(self, update: Update) -> str | None:
        """Gets ready for a new plan without changing weights or state. Returns why it cannot, if it cannot."""
        (optimizer,), gradients = update.optimizers, update.gradients
        self._plans.pop(optimizer, None)
        if why := self.why_unsupported_weights(gradients.slots, update.parameters):
            return why
        formulas, variants = formulas_of(update), set()
        gradients.described = None
        for index, slot in enumerate(gradients.slots):
            target, gradient, formula = local(slot.parameter), gradients.tensors[index], formulas[slot.group]
            if gradient.layout is not torch.strided:
                return f"the gradient of {slot.name} is sparse"
            if (gradient.shape, gradient.device) != (target.shape, target.device):
                return f"{slot.name} changed its shape or device while a window was open"
            if why := optimizer_state.why_unsupported(update.parameters.state_of(slot), slot, formula):
                return why
            is_compact = slot.storage is not None and KINDS.get(gradient.dtype) == KIND_WITH[slot.storage.grad_bits]
            has_kernel = is_compact or gradient.dtype in (torch.float32, slot.parameter.dtype)
            if not (has_kernel and layout.same_order(gradient, target)):
                wide = torch.empty_like(target, dtype=torch.float32)
                gradient = gradients.tensors[index] = wide.copy_(decoded(gradient))
            variants.add(Variant.of(slot, gradient, formula))
        if (described := self._describe(optimizer, gradients)) is None:
            return "a gradient is not a plain tensor"
        self._compile(variants, described[0].device)
        return None

    def apply(self, update: Update) -> None:
        """Runs or queues the update of the weights and the optimizer's state."""
        self._apply(self._plan_for(update), update)

    def _plan_for(self, update: Update) -> Plan:
        (optimizer,), (shapes, addresses) = update.optimizers, update.gradients.described
        plan = self._plans.get(optimizer)
        if plan is None:
            plan = self._plans[optimizer] = Plan(update, shapes.guard)
        plan.set_gradients(*addresses)
        plan.set_keys(update)
        return plan

    def finish(self, update: Update) -> None:
        plan = self._plans[update.optimizers[0]]
        self._finish(plan)
        if plan.has_fresh:
            plan.table[FRESH], plan.has_fresh = 0, False
        # Autograd must notice that weights it has saved were overwritten.
        torch.autograd.graph.increment_version(plan.weights)
        torch_internals.mark_stepped(plan.optimizer)
