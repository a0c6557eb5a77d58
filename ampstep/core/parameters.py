"""The parameters that a step updates, kept in line with optimizers that the user may change at any time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, is_, itemgetter
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ampstep.core import torch_internals
from ampstep.core.layout import Place

Group = dict[str, Any]

_members_of, _place = itemgetter("params"), attrgetter("place")


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter of an optimizer, and what the step keeps for it."""

    name: str
    parameter: Tensor
    """The optimizer's tensor, and the key of its state."""
    source: Tensor
    """The model's tensor, which autograd reaches. Another than `parameter` only with shared_model and apex."""
    sharded: bool
    decays: bool
    group: int = 0
    """Index into `ParameterSet.groups`."""
    master: Tensor | None = field(default=None, repr=False)
    place: Place | None = field(default=None, repr=False)
    """Where the weight was when it was given its master."""
    shares_master: bool = False
    """Another slot, of this step or another, has trained some of the same memory."""
    buffer: Tensor | None = field(default=None, repr=False)
    """Where 16-bit gradients are summed in fp32. Kept between windows, since fresh memory costs page faults."""

    @property
    def target(self) -> Tensor:
        """What the optimizer's arithmetic is done on."""
        return self.parameter if self.master is None else self.master

    def distributed(self, shard: Tensor) -> Tensor:
        """A local gradient as the kind of tensor that the parameter is."""
        if not self.sharded:
            return shard
        like: Any = self.parameter
        from torch.distributed.tensor import DTensor

        whole = DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        # from_local moves the shard to the mesh's device, but FSDP may keep the parameters on the CPU.
        return whole.to(shard.device)


def model_names(model: nn.Module | None) -> dict[Tensor, str]:
    """Names that are the same with and without DDP and torch.compile, so that checkpoints move between them."""
    if model is None:
        return {}
    wrappers = [name for name, module in model.named_modules() if isinstance(module, DistributedDataParallel)]
    prefixes = [f"{name}." if name else "" for name in wrappers]
    names: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters():
        for prefix in prefixes:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        names[parameter] = torch_internals.without_wrappers(name)
    return names


def sparse_weights(model: nn.Module | None) -> set[Tensor]:
    modules = () if model is None else model.modules()
    return {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


class ParameterSet:
    """The slots of all optimizers, in order.

    `find_sources` maps an optimizer's parameters to the model's, where those differ.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        model: nn.Module | None,
        no_decay: Callable[[str, Tensor], bool] | None,
        find_sources: Callable[[], dict[Tensor, Tensor]] = dict,
    ) -> None:
        self.optimizers = optimizers
        self.model = model
        self.slots: list[Slot] = []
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
        self._names = WeakIdKeyDictionary()
        self.refresh()
        if not self.slots:
            raise ValueError("optimizer has no parameters.")

    def refresh(self) -> None:
        """Follows `add_param_group`, `load_state_dict` and edits of `param_groups`."""
        groups: list[Group] = []
        for optimizer in self.optimizers:
            groups += optimizer.param_groups
        if not _same(groups, self.groups) or not all(map(_same, map(_members_of, groups), self._members)):
            self._rebuild(groups)

    def _rebuild(self, groups: list[Group]) -> None:
        known = {slot.parameter: slot for slot in self.slots}
        # Names add up over time: between forward and backward, FSDP shows other tensors than the optimizer's.
        names, sources = self._names, self._find_sources()
        for parameter, name in model_names(self.model).items():
            names[parameter] = name
        placed: dict[Tensor, tuple[Slot, int]] = {}
        taken: set[str] = set()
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
                    decays = self._no_decay is None or not self._no_decay(name, source)
                    slot = Slot(name, parameter, source, torch_internals.is_dtensor(parameter), decays)
                placed[parameter] = slot, index
                taken.add(slot.name)
        for slot, index in placed.values():
            slot.group = index
        self.slots = [slot for slot, _ in placed.values()]
        self.sources = [slot.source for slot in self.slots]
        self.tensors = self.sources + [slot.parameter for slot in self.slots if slot.parameter is not slot.source]
        self.groups = groups
        self.owners = [optimizer for optimizer in self.optimizers for _ in optimizer.param_groups]
        first = 0
        for optimizer in self.optimizers:
            self.group_indices[optimizer] = range(first, first := first + len(optimizer.param_groups))
        self.any_sharded = any(slot.sharded for slot in self.slots)
        self._members = [list(group["params"]) for group in groups]
        self.generation += 1

    def slots_of(self, optimizers: Sequence[Optimizer]) -> list[Slot]:
        if len(optimizers) == len(self.optimizers):
            return self.slots
        groups = {index for optimizer in optimizers for index in self.group_indices[optimizer]}
        return [slot for slot in self.slots if slot.group in groups]

    def any_master(self) -> bool:
        return any(map(_place, self.slots))

    def outsiders(self) -> list[tuple[str, Tensor]]:
        """The model's parameters that are in no optimizer of this step."""
        ours = {slot.name for slot in self.slots}
        return [(name, parameter) for parameter, name in model_names(self.model).items() if name not in ours]

    def find(self, parameter: Tensor) -> Slot:
        for slot in self.slots:
            if parameter is slot.source or parameter is slot.parameter or parameter is slot.master:
                return slot
        raise ValueError("That tensor is not a parameter of this step's optimizers.")

    def clear_model_grads(self) -> None:
        for source in self.sources:
            source.grad = None

    def clear_grads(self) -> None:
        """Also those of masters and of a shared model."""
        for slot in self.slots:
            slot.source.grad = slot.parameter.grad = slot.target.grad = None

    def state_of(self, slot: Slot) -> dict[str, Any]:
        """The optimizer's state for `slot`, without creating an entry."""
        return cast(dict[str, Any], self.owners[slot.group].state.get(slot.parameter, {}))


def states_of(optimizer: Optimizer, parameters: list[Tensor]) -> list[dict[str, Any]]:
    """The optimizer's state for each of `parameters`, without creating entries."""
    state = optimizer.state
    # A tensor's hash is Python code. Most often there is no need for it: these are all the keys, in order.
    if len(state) == len(parameters) and all(map(is_, state, parameters)):
        return list(state.values())
    return [state.get(parameter, {}) for parameter in parameters]


def _same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))
