"""The second pass on compact storage, in plain torch operations: for any device, and pack by pack."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ampstep.compat.torch_internals import local, mark_stepped
from ampstep.engines import optimizer_state
from ampstep.engines.base import Update
from ampstep.engines.options import FACTOR, KEEP, L2, OPTION_COLUMNS, OWN, option_table
from ampstep.engines.plan import Variant, formulas_of
from ampstep.engines.rules import RULE_OF
from ampstep.storage.keys import keys_for
from ampstep.storage.moments import Moment, Moments
from ampstep.storage.packs import Pack, packs_of
from ampstep.storage.split import SplitMasters, in_order_of
from ampstep.tensors import layout, multi_tensor
from ampstep.tensors.devices import widest_float
from ampstep.tensors.tables import KINDS, NONE
from ampstep.tensors.transfers import moved, upload
from ampstep.weights.parameters import Slot

_CPU = torch.device("cpu")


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
    """For one optimizer and gradients that are `covered`. It reads nothing from the device."""
    gradients, formulas = update.gradients, formulas_of(update)
    fresh = optimizer_state.complete(update.parameters, gradients.slots, formulas)
    alike: dict[tuple[Variant, int, torch.device], list[int]] = {}
    for index, (slot, gradient) in enumerate(zip(gradients.slots, gradients.tensors, strict=True)):
        variant = Variant.of(slot, gradient, formulas[slot.group])
        alike.setdefault((variant, slot.group, gradient.device), []).append(index)
    (optimizer,) = update.optimizers
    table, first_group = (
        option_table(update, RULE_OF[type(optimizer)]),
        update.parameters.group_indices[optimizer].start,
    )
    for (variant, group, _), indices in alike.items():
        slots, tensors = [gradients.slots[i] for i in indices], [gradients.tensors[i] for i in indices]
        part, start = replace(gradients, slots=slots, tensors=tensors), (group - first_group) * OPTION_COLUMNS
        _Batch(replace(update, gradients=part), variant, table[start : start + OPTION_COLUMNS]).run(fresh)
    # Autograd must notice that weights it has saved were overwritten.
    torch.autograd.graph.increment_version([slot.parameter for slot in gradients.slots])
    mark_stepped(optimizer)


class _Batch:
    """Tensors of one variant, group and device. `options` is that group's row of the `option_table`."""

    def __init__(self, update: Update, variant: Variant, options: Sequence[float | Tensor]) -> None:
        self._update, self._variant, self._rule = update, variant, variant.formula.rule
        slots = self._slots = update.gradients.slots
        self._weights = [local(slot.parameter).detach() for slot in slots]
        self._targets = [local(slot.target).detach() for slot in slots]
        self._gradients = list(map(in_order_of, self._weights, update.gradients.tensors))
        self._split = SplitMasters.of(slots) if variant.master_bits else None
        self._states = [update.parameters.state_of(slot) for slot in slots]
        self._moments = {key: self._moments_of(key) for key in variant.formula.state}
        self._options = options

    def _moments_of(self, key: str) -> Moments:
        return Moments([moment for state in self._states if (moment := Moment.find(state, key)) is not None])

    def run(self, fresh: set[Slot]) -> None:
        numbers = self._numbers(self._count_steps(fresh))
        keys = keys_for(self._update.seed, [slot.position for slot in self._slots])
        for pack in packs_of(self._weights):
            keep, *coefficients = pack.spread(numbers).split(1, dim=1)
            self._run_on(pack, keep, coefficients, pack.noise(keys) if self._variant.needs_noise else None)

    def _count_steps(self, fresh: set[Slot]) -> Tensor:
        if not self._rule.counts_steps:
            return torch.tensor([1 if slot in fresh else 2 for slot in self._slots], device=_CPU)
        steps = [state["step"].view(()) for state in self._states]
        multi_tensor.increment_(steps)
        if len({step.device for step in steps}) > 1:
            steps = [moved(step, self._weights[0].device) for step in steps]
        return torch.stack(steps)

    def _numbers(self, steps: Tensor) -> Tensor:
        """A row per tensor: what decay keeps, and the rule's coefficients. The host's, unless the device has a part."""
        device, group = self._weights[0].device, self._update.parameters.groups[self._slots[0].group]
        own = len(self._rule.options(group))
        options = [self._options[KEEP], *self._options[OWN : OWN + own]]
        home = device if not steps.is_cpu or any(isinstance(each, Tensor) for each in options) else _CPU
        dtype = widest_float(home)
        keep, *given = (
            each.to(home, dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype, device=home)
            for each in options
        )
        keep = torch.where(upload([slot.decays for slot in self._slots], torch.bool, home), keep, 1)
        columns = torch.broadcast_tensors(keep, *self._rule.coefficients(moved(steps, home).to(dtype), *given))
        return moved(torch.stack(columns, dim=1).float(), device)

    def _run_on(self, pack: Pack, keep: Tensor, coefficients: Sequence[Tensor], noise: Tensor | None) -> None:
        weight = self._load_weights(pack) * keep
        grad = pack.read(self._gradients).float() * self._options[FACTOR]
        if (limit := self._update.limit) is not None:
            grad.clamp_(-limit, limit)
        if self._options[L2]:
            grad += self._options[L2] * weight
        state = [self._moments[key].load(pack) if key in self._moments else grad for key in self._rule.state]
        weight, *state = self._rule.update(weight, grad, *state, *coefficients, *self._variant.formula.switches)
        for key, values in zip(self._rule.state, state, strict=True):
            if key in self._moments:
                self._moments[key].store(pack, values, noise)
        if self._split is not None:
            self._split.store(pack, weight, noise)
            return
        pack.write(self._targets, weight)
        if self._variant.weight_kind != NONE:
            pack.write(self._weights, weight.to(self._weights[0].dtype))

    def _load_weights(self, pack: Pack) -> Tensor:
        if self._split is not None:
            return self._split.load(pack)
        exact = pack.read(self._targets)
        if self._variant.weight_kind == NONE:
            return exact
        seen = pack.read(self._weights)
        return torch.where(exact.to(seen.dtype) == seen, exact, seen)
