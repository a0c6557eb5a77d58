"""The micro-batches of one update: their weights, their losses and the sums of their gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep.compat.torch_internals import local
from ampstep.gradients.closed_window import Gradients, any_sparse, measurable
from ampstep.storage.sums import moved_sum
from ampstep.tensors.devices import widest_float
from ampstep.tensors.transfers import moved
from ampstep.weights.parameters import Slot


@dataclass(slots=True)
class Totals:
    """A closed window's numbers, over all ranks."""

    share: float
    """The weight that the reduced sums carry, as `Window.share` is for one rank's."""
    weight: float
    loss: float
    overflowed: bool = False
    """Whether apex reported an overflow."""
    penalty_overflowed: bool = False
    has_new_low_bits: bool = False
    """Whether some rank has low bits from a cast or a load, which its replicas may lack."""
    has_code_around_step: bool = False
    """Whether some rank must call `optimizer.step()`, as for a hook on it. All ranks must then do the same."""


class Window:
    """Holds `Σ scale · (wᵢ / reference) · ∇lossᵢ`.

    The reference is the largest weight so far, or one that the ranks have agreed on. So the size of the weights costs
    no overflow, and equal weights cost no arithmetic.
    """

    expects_more = False
    """Whether the window is known to get another micro-batch after the one that is running."""
    has_weight_0 = False
    is_lent = False
    """Whether the sums are the `.grad` of a user's loop, which must stay as they are."""
    is_exact = False
    """Whether all sums are to be fp32, whatever the step's storage is."""

    def __init__(self) -> None:
        self.pending = 0
        self.loss_scale = 1.0
        self.scale = 1.0
        """The scale that the sums carry: `loss_scale`, except that apex hands gradients over unscaled."""
        self.sums: dict[Slot, Tensor] = {}
        self.editable: set[Slot] = set()
        """Slots whose sums are known to own their memory, and to be compact or at least fp32."""
        self.roundings: dict[Slot, int] = {}
        """For each slot whose sum is compact, how often that has been rounded. Each time needs noise of its own."""
        self.weightless: set[Slot] = set()
        """Slots that only micro-batches of weight 0 have reached. Those run a backward pass if other ranks need it."""
        self.weight = 0.0
        self.lightest = math.inf
        self.heaviest = 0.0
        self.reference = 0.0
        self.share = 0.0
        """The total weight that the sums carry, `Σ wᵢ / reference`."""
        self.loss_sum: Tensor | None = None
        """The weighted loss `Σ (wᵢ / reference) · lossᵢ`, which stays on the device until the window closes."""
        self.penalty_overflow: Tensor | None = None
        """Whether the loss scale made a result of `step.grad` overflow, and so is to blame for a non-finite loss."""
        self.overflowed = False
        """Whether apex has reported an overflow in any micro-batch of this window."""

    def open(self, loss_scale: float, in_gradients: bool) -> None:
        self.loss_scale, self.scale = loss_scale, loss_scale if in_gradients else 1.0

    def unscale(self, share: float) -> float:
        """The factor that turns the sums into the true gradient, if they carry the total weight `share`."""
        return 1 / (self.scale * share) if share else 1.0

    def add(self, weight: float, reference: float) -> float:
        """Counts a micro-batch, and returns `weight / reference`. The sums must have that reference already."""
        self.pending += 1
        if reference != self.reference:
            self.share *= self.reference / reference
            if self.loss_sum is not None:
                self.loss_sum.mul_(self.reference / reference)
            self.reference = reference
        if weight == 0:
            self.has_weight_0 = True
            return 0.0
        share = weight / reference
        self.weight += weight
        self.lightest, self.heaviest = min(self.lightest, weight), max(self.heaviest, weight)
        self.share += share
        return share

    def add_loss(self, loss: Tensor, share: float) -> None:
        term = loss.detach()
        if self.loss_sum is None:
            self.loss_sum = term.to(widest_float(term.device), copy=True).unsqueeze_(0)
            if share != 1:
                self.loss_sum.mul_(share)
        elif self.loss_sum.is_cpu and term.is_cpu:
            self.loss_sum.add_(term, alpha=share)
        else:
            if self.loss_sum.is_cpu and term.is_cuda:
                self.loss_sum = moved(self.loss_sum, term.device)
            self.loss_sum.add_(moved(term, self.loss_sum.device), alpha=share)

    def note_penalty(self, overflowed: Tensor) -> None:
        earlier = self.penalty_overflow
        self.penalty_overflow = overflowed if earlier is None else overflowed | earlier.to(overflowed.device)

    def follow_parameters(self, device: torch.device) -> None:
        """Moves each sum to its parameter's device after the model has moved, and the other numbers to `device`."""
        self.sums = {slot: moved_sum(total, local(slot.in_model).device) for slot, total in self.sums.items()}
        if self.loss_sum is not None:
            self.loss_sum = moved(self.loss_sum, device)
        if self.penalty_overflow is not None:
            self.penalty_overflow = moved(self.penalty_overflow, device)

    def take(self, slots: list[Slot], may_be_borrowed: bool = False) -> Gradients:
        """Moves the sums out, in the order of `slots`."""
        sums, self.sums = self.sums, {}
        used, tensors = list(sums), list(sums.values())
        if used != slots:
            used = [slot for slot in slots if slot in sums]
            tensors = [sums[slot] for slot in used]
        sums.clear()
        lent = tuple(tensors) if self.is_lent else ()
        tensors = list(map(measurable, tensors)) if any_sparse(tensors) else tensors
        return Gradients(used, tensors, may_be_borrowed=may_be_borrowed and not self.is_lent, lent=lent)
