"""The parameters that a step updates, kept in line with optimizers that the user may change at any time."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, is_, itemgetter
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.compat.optimizers import state_holders
from ampstep.errors import AmpStepError, list_names
from ampstep.storage.compact import Compact, Storage, storage_of
from ampstep.storage.formats import BLOCK
from ampstep.storage.keys import keys_for, shifted
from ampstep.tensors import offload
from ampstep.tensors.batches import SHARES, batches
from ampstep.tensors.layout import KnownShapes, is_plain, overlapping
from ampstep.tensors.offload import Host
from ampstep.tensors.tables import Table
from ampstep.weights.low_bits import exact_values
from ampstep.weights.masters import Master
from ampstep.weights.names import model_names

Group = dict[str, Any]

_FEW_ROWS, _ROWS_PER_COLUMN = 64, 10
_members_of, _master = itemgetter("params"), attrgetter("master")
_is_cpu, _is_cuda = attrgetter("is_cpu"), attrgetter("is_cuda")


@dataclass(eq=False)
class Slot:
    """One parameter of an optimizer, and what the step keeps for it."""

    name: str
    parameter: Tensor
    """The optimizer's tensor, and the key of its state."""
    in_model: Tensor
    """The model's tensor, which autograd reaches. It differs from `parameter` only with shared_model and apex."""
    sharded: bool
    decays: bool = True
    decided_for: object = field(default=None, repr=False)
    """The shape and dtype that `no_decay` was asked about."""
    group: int = 0
    """Index into `ParameterSet.groups`."""
    master: Master | None = field(default=None, repr=False)
    buffer: Tensor | None = field(default=None, repr=False)
    """Where 16-bit gradients are summed in fp32. It outlasts a window, since fresh memory costs page faults."""
    position: int = 0
    """Index into `ParameterSet.in_model_order`."""
    noise: int = 0
    """What tells its rounding noise from that of other parameters."""
    storage: Compact | None = None
    """The storage that the user has asked for, if the slot's optimizer can be compact."""
    state_host: Host | None = None
    """Where its master and its state are allocated, if those are offloaded."""
    sum_host: Host | None = None
    """The same for the sum of its gradients."""
    first_element: int = 0
    """If the slot stands for a stretch of a parameter, where that begins."""

    @property
    def split_bits(self) -> int:
        """The master's bits, if an update has to work on the bf16 weight and its low bits. Otherwise 0."""
        master = self.master
        is_split = master is not None and master.values is None and self.parameter.dtype is torch.bfloat16
        return master.bits if master is not None and is_split else 0

    @property
    def weight_dtype(self) -> torch.dtype:
        """The dtype of the model's weight, also while its master is swapped in."""
        return self.in_model.dtype if self.master is None else self.master.dtype

    @property
    def exact_dtype(self) -> torch.dtype:
        """The dtype of the optimizer's arithmetic."""
        return self.parameter.dtype if self.master is None else torch.float32

    @property
    def is_placeholder(self) -> bool:
        """Whether the parameter has no values yet: it is a lazy module's, or is on the meta device."""
        return self.parameter.is_meta or is_lazy(self.parameter)

    @property
    def optimized(self) -> Tensor:
        """The master if there is one, and otherwise the parameter. Hooks get it, and find the true gradient on it.

        A split master is no tensor, so a second tensor on its weight's memory stands for it.
        """
        if (master := self.master) is None:
            return self.parameter
        if master.values is not None:
            return master.values
        return master.alias if master.alias is not None and self.split_bits else self.parameter

    def exact_values(self) -> Tensor:
        """The weight at its full precision. For a split master that is a copy."""
        return self.distributed(exact_values(self.parameter).float()) if self.split_bits else self.optimized

    def empty(self, dtype: torch.dtype, device: torch.device | str | None = None) -> Tensor:
        """A new tensor for its state that is laid out and sharded like the parameter."""
        home = self.state_host if device is None else torch.device(device)
        return self.distributed(offload.empty_like(torch_internals.local(self.parameter), dtype, home))

    @property
    def is_offloaded(self) -> bool:
        return self.state_host is not None and torch_internals.local(self.parameter).is_cuda

    def distributed(self, shard: Tensor) -> Tensor:
        """Wraps this rank's shard in a DTensor if the parameter is one. It stays on the same memory."""
        return torch_internals.spread_like(shard, self.parameter) if self.sharded else shard


def masters_of(slots: Iterable[Slot]) -> list[Master]:
    return list(filter(None, map(_master, slots)))


def in_shares(slots: Sequence[Slot], least: int = 1) -> list[list[Slot]]:
    """Batches whose number does not grow with that of `slots`. They go by whole sizes, so all ranks find the same."""
    sizes = [slot.parameter.numel() for slot in slots]
    found = batches(sizes, max(-(-sum(sizes) // SHARES), least), overfills=True)
    return [[slots[piece.tensor] for piece in batch] for batch in found]


def keys_of(seed: int, slots: Sequence[Slot]) -> Table:
    """The key of each slot's rounding noise in the update that has this seed."""
    return shifted(keys_for(seed, [slot.noise for slot in slots]), [slot.first_element for slot in slots])


def sharing_memory(parameters: "ParameterSet", slots: Sequence[Slot]) -> list[list[Slot]]:
    """The sets of trained weights that overlap in memory and have one of `slots`."""
    wanted = set(slots)
    trained = [slot for slot in parameters.slots if slot in wanted or slot.in_model.requires_grad]
    sets = overlapping([torch_internals.local(slot.parameter) for slot in trained])
    return [members for each in sets if not wanted.isdisjoint(members := [trained[index] for index in each])]


def sparse_weights(model: nn.Module | None) -> set[Tensor]:
    return {each.weight for each in _embeddings_in(model) if each.sparse}


def _embeddings_in(model: nn.Module | None) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [] if model is None else [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]


_of_living_steps: "WeakValueDictionary[int, ParameterSet]" = WeakValueDictionary()


class ParameterSet:
    """The slots of all optimizers, in order.

    `find_sources` maps an optimizer's parameters to the model's, where those differ.
    """

    storages: Mapping[Optimizer, Storage] = {}
    """The storage of each optimizer that is compact."""
    layouts = 0
    """Rises when `refuse_resized` finds another shape, dtype, device or `requires_grad`, and with `generation`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        model: nn.Module | None,
        no_decay: Callable[[str, Tensor], bool] | None,
        find_sources: Callable[[], dict[Tensor, Tensor]] = dict,
        storages: Mapping[Optimizer, Storage] | None = None,
        keys_noise_by_shape: bool = False,
        offloads: str | None = None,
    ) -> None:
        self.state_host = None if offloads is None else Host()
        self.sum_host = Host(recycles=True) if offloads == "all" else None
        self._keys_noise_by_shape = keys_noise_by_shape
        self.optimizers, self.storages = optimizers, storages or {}
        self.model = model
        self.slots: list[Slot] = []
        self.in_model_order: list[Slot] = []
        """The slots group by group, in an order that is the same however a rank has listed them."""
        self.sources: list[Tensor] = []
        self.tensors: list[Tensor] = []
        """The sources, and the optimizer's parameters where those are others."""
        self.groups: list[Group] = []
        self.owners: list[Optimizer] = []
        """The optimizer of each group."""
        self.group_indices: dict[Optimizer, range] = {}
        self.any_sharded = False
        self.generation = 0
        """Rises whenever slots or groups change, so that what is derived from them can be cached."""
        self._no_decay = no_decay
        self._find_sources = find_sources
        self._members: list[list[Tensor]] = []
        self._sharded_by_name: dict[str, Tensor] = {}
        self._grad_dtypes: dict[Tensor, torch.dtype] = {}
        self.refresh()
        if not self.slots:
            raise ValueError("optimizer has no parameters.")

    def announce(self) -> None:
        """Lets other steps know that one trains these parameters."""
        _of_living_steps[id(self)] = self

    def of_other_steps(self) -> list["ParameterSet"]:
        found = (reference() for reference in _of_living_steps.valuerefs())
        return [each for each in found if each is not None and each is not self]

    def refresh(self) -> None:
        """Follows `add_param_group`, `load_state_dict` and edits of `param_groups`."""
        groups: list[Group] = []
        for optimizer in self.optimizers:
            groups += optimizer.param_groups
        if not _same(groups, self.groups) or not all(map(_same, map(_members_of, groups), self._members)):
            self._rebuild(groups)

    def _rebuild(self, groups: list[Group]) -> None:
        known = {slot.parameter: slot for slot in self.slots}
        names, sources = self._names(), self._find_sources()
        self._embeddings = {each.weight for each in _embeddings_in(self.model)} if self.storages else set()
        placed: dict[Tensor, tuple[Slot, int]] = {}
        taken: set[str] = set()
        owners = [optimizer for optimizer in self.optimizers for _ in optimizer.param_groups]
        storages: dict[Slot, Compact | None] = {}
        for index, group in enumerate(groups):
            given = group.get("param_names", ())
            for position, parameter in enumerate(group["params"]):
                if parameter in placed:
                    raise ValueError(
                        f"Parameter {placed[parameter][0].name} is in the step's optimizers twice, and would be "
                        "updated twice. Give it to one group of one optimizer."
                    )
                slot = known.get(parameter)
                if slot is None:
                    source = sources.get(parameter, parameter)
                    name = names.get(source) or (given[position] if position < len(given) else "")
                    if not name or name in taken:
                        name = f"group{index}.param{position}"
                    slot = Slot(name, parameter, source, torch_internals.is_dtensor(parameter))
                    slot.state_host, slot.sum_host = self.state_host, self.sum_host
                    self.review_decay([slot])
                placed[parameter], storages[slot] = (slot, index), self._storage_for(slot, owners[index])
                taken.add(slot.name)
        self.owners = owners
        for slot, index in placed.values():
            slot.group, slot.storage = index, storages[slot]
        self.slots = [slot for slot, _ in placed.values()]
        self.in_model_order = _in_model_order(self.slots, self.model)
        for position, slot in enumerate(self.in_model_order):
            slot.position = slot.noise = position
            if self._keys_noise_by_shape:  # Without a model, nothing else is sure to be the same on all replicas.
                slot.noise = 0 if is_lazy(slot.parameter) else slot.parameter.numel() % 2**20
        self.sources = [slot.in_model for slot in self.slots]
        self.tensors = self.sources + [slot.parameter for slot in self.slots if slot.parameter is not slot.in_model]
        self.groups = groups
        first = 0
        for optimizer in self.optimizers:
            self.group_indices[optimizer] = range(first, first := first + len(optimizer.param_groups))
        self.any_sharded = any(slot.sharded for slot in self.slots)
        self._members = [list(group["params"]) for group in groups]
        self._placeholders = [slot for slot in self.slots if slot.is_placeholder]
        self._remember_shapes()
        self.generation += 1

    def _storage_for(self, slot: Slot, optimizer: Optimizer) -> Compact | None:
        """A function is not asked about a lazy module's parameter until that has a shape."""
        storage = self.storages.get(optimizer)
        found = None if callable(storage) and is_lazy(slot.in_model) else storage_of(storage, slot.name, slot.in_model)
        if found is not None and found.state_bits < (least := self._least_state_bits(slot.in_model)):
            return replace(found, state_bits=least)
        return found

    def _least_state_bits(self, weight: Tensor) -> int:
        """A rare row of an embedding lags if it shares a block, and so a scale, with frequent ones."""
        if is_lazy(weight) or weight.ndim != 2 or weight.shape[1] % BLOCK == 0:
            return 4
        rows, width = weight.shape
        # Without a model, the shape must tell what may be an embedding.
        looks_like_one = rows > (_FEW_ROWS if width < BLOCK else _ROWS_PER_COLUMN * width)
        if not (looks_like_one if self.model is None else weight in self._embeddings):
            return 4
        return 16 if width < BLOCK else 8

    def refuse_resized(self, with_gradients: Container[Slot]) -> None:
        """Refuses a new shape while a sum or state has the old one. Fused kernels would write out of bounds."""
        if (resized := self._shapes.changed()) is None:
            return
        for index, old in resized.items():
            slot = self.slots[index]
            what = f"{slot.name} was resized from {tuple(old)} to {tuple(slot.parameter.shape)}"
            if slot in with_gradients:
                raise AmpStepError(f"{what} while a window was open. Call discard(), and next time flush() first.")
            states = [holder.state.get(slot.parameter, {}) for holder in state_holders(self.owners[slot.group])]
            if any(getattr(value, "shape", None) == old != () for state in states for value in state.values()):
                raise AmpStepError(
                    f"{what}, and the optimizer's state for it still has the old shape. Resize that too, or let it "
                    "start anew: del optimizer.state[parameter]."
                )
        self._remember_shapes()

    def _remember_shapes(self) -> None:
        self._shapes = KnownShapes([slot.parameter for slot in self.slots])
        self.layouts += 1

    def _names(self) -> dict[Tensor, str]:
        names = model_names(self.model)
        # Between forward and backward, FSDP shows other tensors than the optimizer's. The references are strong, since
        # torch refuses to swap a tensor that has a weak one.
        self._sharded_by_name |= {name: each for each, name in names.items() if torch_internals.is_dtensor(each)}
        return {each: name for name, each in self._sharded_by_name.items()} | names

    def review_decay(self, slots: Sequence[Slot]) -> None:
        """Asks `no_decay` again about parameters that have changed since it was last asked."""
        if self._no_decay is None:
            return
        for slot in slots:
            if not is_lazy(slot.in_model) and (facts := (slot.in_model.shape, slot.in_model.dtype)) != slot.decided_for:
                slot.decays, slot.decided_for = not self._no_decay(slot.name, slot.in_model), facts

    def refuse_lazy(self, action: str, error: type[AmpStepError]) -> None:
        if lazy := [slot.name for slot in self._placeholders if is_lazy(slot.parameter)]:
            raise error(
                f"{action} needs the shapes of {list_names(lazy)}, which a lazy module has not set yet. Load the model "
                "or run one forward pass first."
            )

    def refuse_meta(self, action: str, error: type[AmpStepError]) -> None:
        if not self._placeholders:
            return
        if not all(slot.is_placeholder for slot in self._placeholders):
            for slot in self._placeholders:
                slot.storage = self._storage_for(slot, self.owners[slot.group])
            self._placeholders = [slot for slot in self._placeholders if slot.is_placeholder]
            self._remember_shapes()
        meta = [slot.name for slot in self._placeholders if slot.parameter.is_meta and slot.in_model.requires_grad]
        # A part of the model that is never used may stay there.
        if meta and len(meta) == sum(source.requires_grad for source in self.sources):
            raise error(
                f"{action} cannot work while the optimizer's {list_names(meta)} are on the meta device. to_empty() "
                "gives a model new parameters: call it before building the optimizer and the step."
            )

    def groups_of(self, optimizers: Sequence[Optimizer]) -> set[int]:
        return {index for optimizer in optimizers for index in self.group_indices[optimizer]}

    def slots_of(self, optimizers: Sequence[Optimizer]) -> list[Slot]:
        if len(optimizers) == len(self.optimizers):
            return self.slots
        groups = self.groups_of(optimizers)
        return [slot for slot in self.slots if slot.group in groups]

    def device_types(self) -> list[str]:
        """The types of device that the model's parameters are on."""
        sources = self.sources
        if all(map(_is_cpu, sources)):
            return ["cpu"]
        if all(map(_is_cuda, sources)):
            return ["cuda"]
        return sorted({source.device.type for source in sources} - {"meta"}) or ["meta"]

    def any_master(self) -> bool:
        return any(map(_master, self.slots))

    def slots_with_masters(self) -> list[Slot]:
        return list(filter(_master, self.slots))

    def outsiders(self) -> list[tuple[str, Tensor]]:
        """The model's parameters that are in no optimizer of this step."""
        ours = {slot.name for slot in self.slots}
        return [(name, parameter) for parameter, name in model_names(self.model).items() if name not in ours]

    def with_outsiders(self) -> list[Slot]:
        """The slots, and a new one for each of the `outsiders`."""
        return self.slots + [
            Slot(name, each, each, torch_internals.is_dtensor(each)) for name, each in self.outsiders()
        ]

    def find(self, parameter: Tensor) -> Slot:
        for slot in self.slots:
            if parameter is slot.in_model or parameter is slot.parameter or parameter is slot.optimized:
                return slot
        raise ValueError("That tensor is not a parameter of this step's optimizers.")

    def clear_model_grads(self) -> None:
        for source in self.sources:
            source.grad = None

    def clear_grads(self) -> None:
        """Clears `.grad` on the model, on the masters and on a shared model."""
        for slot in self.slots:
            slot.in_model.grad = slot.parameter.grad = slot.optimized.grad = None
        self.restore_grad_dtypes()

    def set_grads(self, slots: Sequence[Slot], holders: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        """Gives each holder its slot's gradient, in the dtype of the optimizer's arithmetic."""
        for slot, holder, tensor in zip(slots, holders, tensors, strict=True):
            dtype = torch.float32 if slot.split_bits else holder.dtype
            if tensor.dtype != dtype:
                tensor = tensor.to(dtype)
            if slot.sharded:
                tensor = slot.distributed(tensor)
            self.set_grad(holder, tensor)

    def set_grad(self, holder: Tensor, grad: Tensor) -> None:
        """Sets `.grad`, even to a wider dtype than `holder` has. torch compares the two only in the assignment."""
        if grad.dtype is holder.dtype:
            self._assign_grad(holder, grad)
            return
        weight = torch_internals.get_data(holder)
        torch_internals.set_data(holder, grad if grad.layout is torch.strided else _any_values_like(grad))
        try:
            self._assign_grad(holder, grad)
        finally:
            torch_internals.set_data(holder, weight)

    def _assign_grad(self, holder: Tensor, grad: Tensor) -> None:
        try:
            holder.grad = grad
        except RuntimeError:
            if (wanted := getattr(holder, "grad_dtype", None)) in (None, holder.dtype):
                raise
            # `grad_dtype` is for the backward pass. The optimizer must get the sum as it is.
            self._grad_dtypes[holder] = wanted
            holder.grad_dtype = None
            holder.grad = grad

    def restore_grad_dtypes(self) -> None:
        while self._grad_dtypes:
            holder, dtype = self._grad_dtypes.popitem()
            holder.grad = None
            holder.grad_dtype = dtype

    def state_of(self, slot: Slot) -> dict[str, Any]:
        """The optimizer's state for `slot`, without creating an entry."""
        return cast(dict[str, Any], self.owners[slot.group].state.get(slot.parameter, {}))

    def place_state(self, slots: Iterable[Slot]) -> None:
        """Offloads the state that an optimizer has made by itself, or brings back what an earlier step offloaded."""
        for slot in slots:
            state = self.state_of(slot)
            for key, value in list(dict.items(state)) if isinstance(state, dict) else ():
                shard = torch_internals.local(value) if isinstance(value, Tensor) else None
                if shard is not None and is_plain(shard) and not offload.is_placed(shard, slot.state_host):
                    moved = offload.placed(shard, slot.state_host)
                    state[key] = moved if shard is value else torch_internals.spread_like(moved, value)


def states_of(optimizer: Optimizer, parameters: list[Tensor]) -> list[dict[str, Any]]:
    """The optimizer's state for each of `parameters`, without creating entries."""
    state = optimizer.state
    # A tensor's hash is Python code. Most often there is no need for it: these are all the keys, in order.
    if len(state) == len(parameters) and all(map(is_, state, parameters)):
        return list(state.values())
    return [state.get(parameter, {}) for parameter in parameters]


def _in_model_order(slots: list[Slot], model: nn.Module | None) -> list[Slot]:
    """Sorts the groups by their first parameter, and each by the model's order. Others' parameters come last."""
    places = {name: place for place, name in enumerate(model_names(model).values())}
    groups: dict[int, list[Slot]] = {}
    for slot in sorted(slots, key=lambda slot: places.get(slot.name, len(places))):
        groups.setdefault(slot.group, []).append(slot)
    return [slot for members in groups.values() for slot in members]


def _any_values_like(sparse: Tensor) -> Tensor:
    return torch.empty((), dtype=sparse.dtype, device=sparse.device).expand(sparse.shape)


def _same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))
