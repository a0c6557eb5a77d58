"""The second pass on compact storage, in plain torch operations: for any device, and pack by pack."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ampstep.compat.torch_internals import local, mark_stepped
from ampstep.engines import optimizer_state
from ampstep.engines.base import Update
from ampstep.engines.options import FACTOR, KEEP, L2, OPTION_COLUMNS, OWN, option_table
from ampstep.engines.plan import Variant, formulas_of
from ampstep.engines.rules import RULE_OF
from ampstep.engines.rules.base import Rule
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import Moment, Moments
from ampstep.storage.packs import Pack, packs_of
from ampstep.storage.split import SplitMasters, in_order_of
from ampstep.storage.sums import Sums, decoded
from ampstep.tensors import layout, multi_tensor
from ampstep.tensors.devices import widest_float
from ampstep.tensors.elementwise import Number
from ampstep.tensors.tables import KINDS, NONE
from ampstep.tensors.transfers import moved, upload
from ampstep.weights.master import with_edits
from ampstep.weights.parameters import Slot

_CPU = torch.device("cpu")
_Row = Sequence[float | Tensor]


def covered(update: Update) -> list[bool]:
    """For each gradient of one compact optimizer, whether `apply` can take it. Others need `optimizer.step()`."""
    parameters, formulas = update.parameters, formulas_of(update)
    trained = [slot for slot in parameters.slots if slot.source.requires_grad or slot.master is not None]
    overlaps = layout.overlapping([local(slot.parameter) for slot in trained])
    shared = {trained[index] for indices in overlaps for index in indices}
    return [
        slot not in shared
        and _is_plain(local(slot.parameter))
        and layout.is_dense(local(slot.parameter))
        and _is_plain(gradient)
        and (gradient.shape, gradient.device) == (local(slot.parameter).shape, local(slot.parameter).device)
        and not optimizer_state.why_unsupported(parameters.state_of(slot), slot, formulas[slot.group])
        for slot, gradient in zip(update.gradients.slots, update.gradients.tensors, strict=True)
    ]


def _is_plain(tensor: Tensor) -> bool:
    is_strided = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_strided and tensor.dtype in KINDS and not tensor.is_neg()


@torch.no_grad()
def apply(update: Update) -> None:
    """Updates the `covered` parameters of one optimizer, and reads nothing from the device."""
    gradients, formulas = update.gradients, formulas_of(update)
    fresh = optimizer_state.complete(update.parameters, gradients.slots, formulas)
    alike: dict[tuple[Variant, int, torch.device], list[int]] = {}
    for index, (slot, gradient) in enumerate(zip(gradients.slots, gradients.tensors, strict=True)):
        if not layout.same_order(gradient, weight := local(slot.parameter)):
            gradient = gradients.tensors[index] = in_order_of(weight, decoded(gradient))
        variant = Variant.of(slot, gradient, formulas[slot.group])
        alike.setdefault((variant, slot.group, gradient.device), []).append(index)
    (optimizer,) = update.optimizers
    table = option_table(update, RULE_OF[type(optimizer)])
    for (variant, group, _), indices in alike.items():
        slots, tensors = [gradients.slots[i] for i in indices], [gradients.tensors[i] for i in indices]
        start = (group - update.parameters.group_indices[optimizer].start) * OPTION_COLUMNS
        _apply_alike(update, variant, slots, tensors, table[start : start + OPTION_COLUMNS], fresh)
    # Autograd must notice that weights it has saved were overwritten.
    torch.autograd.graph.increment_version([slot.parameter for slot in gradients.slots])
    mark_stepped(optimizer)


@dataclass
class Operands:
    """What the update of one variant writes. The trial of the triton kernel takes `update` as its reference."""

    variant: Variant
    weights: Sequence[Tensor]
    targets: Sequence[Tensor]
    """The fp32 weights or whole masters, unless the masters are `split`."""
    split: SplitMasters | None
    moments: dict[str, Moments]

    def masters(self, pack: Pack) -> Tensor:
        return pack.read(self.targets) if self.split is None else self.split.load(pack)

    def update(
        self, pack: Pack, grad: Tensor, keep: Tensor, l2: Number, coefficients: Sequence[Tensor], noise: Tensor | None
    ) -> None:
        """Updates one pack. `grad` is its true and clipped gradient."""
        (rule, switches), weight = self.variant.formula, self.masters(pack)
        has_whole_masters = self.split is None and self.variant.weight_kind != NONE
        if has_whole_masters:
            weight = with_edits(weight, pack.read(self.weights))
        weight = weight * keep
        if l2:
            grad += l2 * weight
        state = [self.moments[key].load(pack) if key in self.moments else grad for key in rule.state]
        weight, *state = rule.update(weight, grad, *state, *coefficients, *switches)
        for key, moments in self.moments.items():
            moments.store(pack, state[rule.state.index(key)], noise)
        if self.split is None:
            pack.write(self.targets, weight)
        else:
            self.split.store(pack, weight, noise)
        if has_whole_masters:
            pack.write(self.weights, weight.to(self.weights[0].dtype))


def _apply_alike(
    update: Update, variant: Variant, slots: list[Slot], gradients: list[Tensor], options: _Row, fresh: set[Slot]
) -> None:
    """Updates tensors of one variant, group and device. `options` is that group's row of the `option_table`."""
    rule, states = variant.formula.rule, list(map(update.parameters.state_of, slots))
    weights = [local(slot.parameter).detach() for slot in slots]
    targets = [local(slot.target).detach() for slot in slots]
    sums = Sums(gradients)
    moments = {
        key: Moments([moment for state in states if (moment := Moment.find(state, key)) is not None])
        for key in variant.formula.state
    }
    operands = Operands(variant, weights, targets, SplitMasters.of(slots) if variant.master_bits else None, moments)
    if rule.counts_steps:
        steps = _count_steps([state["step"].view(()) for state in states], weights[0].device)
    else:
        steps = torch.tensor([1 if slot in fresh else 2 for slot in slots], device=_CPU)
    numbers, keys = _numbers(rule, slots, options, steps), keys_for(update.seed, [slot.position for slot in slots])
    for pack in packs_of(weights):
        keep, *coefficients = pack.spread(numbers).split(1, dim=1)
        grad = sums.load(pack) * options[FACTOR]
        if update.limit is not None:
            grad.clamp_(-update.limit, update.limit)
        operands.update(pack, grad, keep, options[L2], coefficients, pack.noise(keys) if variant.needs_noise else None)


def _count_steps(steps: list[Tensor], device: torch.device) -> Tensor:
    multi_tensor.increment_(steps)
    if len({step.device for step in steps}) > 1:
        steps = [moved(step, device) for step in steps]
    return torch.stack(steps)


def _numbers(rule: Rule, slots: list[Slot], options: _Row, steps: Tensor) -> Tensor:
    """A row per tensor of what decay keeps and the rule's coefficients. The host computes them if it can."""
    device, inputs = local(slots[0].parameter).device, [options[KEEP], *options[OWN : OWN + rule.option_count]]
    home = device if not steps.is_cpu or any(isinstance(each, Tensor) for each in inputs) else _CPU
    dtype = widest_float(home)
    keep, *given = (
        each.to(home, dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype, device=home)
        for each in inputs
    )
    keep = torch.where(upload([slot.decays for slot in slots], torch.bool, home), keep, 1)
    columns = torch.broadcast_tensors(keep, *rule.coefficients(moved(steps, home).to(dtype), *given))
    return moved(torch.stack(columns, dim=1).float(), device)
