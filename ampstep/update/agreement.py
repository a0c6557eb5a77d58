"""Everything that must be the same on all ranks, for replicas to stay equal and for collectives to match."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampstep.compat import frameworks, torch_internals
from ampstep.compat.optimizers import is_torchs
from ampstep.distributed import replicas
from ampstep.distributed.base import Ranks
from ampstep.distributed.comparison import Topic, compare
from ampstep.errors import UnsupportedError
from ampstep.gradients.step_state import StepState
from ampstep.hooks.assert_trained import AssertTrained
from ampstep.hooks.calling import HookList
from ampstep.policies.clipper import Clipper
from ampstep.policies.loss_scale import Scale
from ampstep.policies.schedulers import Schedulers
from ampstep.policies.skipping import SkipPolicy
from ampstep.weights.parameters import Group, ParameterSet, Slot

# Of an optimizer that is not torch's, only these are known to mean the same on every rank.
_COMMON_OPTIONS = ("lr", "betas", "eps", "weight_decay", "momentum", "nesterov", "amsgrad", "maximize")

_SAME_OPTIMIZER = "Give every rank the same parameters, groups and options. Only their order may differ."
_SAME_VALUES = (
    "Replicas must start alike, and fully_shard does not see to that. Build the model from one seed on every rank, and "
    "load a checkpoint on all of them or on none."
)


@dataclass(eq=False)
class Agreement:
    """Compares the ranks' settings once, in the first call, when they have loaded and set all that they will.

    `arguments` has those arguments of the constructor that never change.
    """

    arguments: Mapping[str, object]
    state: StepState
    parameters: ParameterSet
    ranks: Ranks
    scale: Scale
    skips: SkipPolicy
    clipper: Clipper
    schedulers: Schedulers
    hooks: HookList
    is_reached: bool = False

    def check(self) -> None:
        if not self.is_reached:
            self._compare()
            self.is_reached = True
        self.ranks.check_outsiders()

    def _compare(self) -> None:
        ranks, largest = self.ranks, self.ranks.largest
        assert largest is not None
        # Parameters outside the wrapped model have a check and an advice of their own.
        outsiders = set(ranks.outsiders())
        trained = [s for s in ranks.slots if s.in_model.requires_grad and not s.is_placeholder and s not in outsiders]
        values = {
            "the values": replicas.checksums({slot: [slot.in_model] for slot in trained}),
            "the optimizer's state": replicas.checksums({slot: self._state_of(slot) for slot in trained}),
        }
        unsharded = {f"{what} of {s.name}": sums[s] for what, sums in values.items() for s in trained if not s.sharded}
        topics = [
            *self._step_topics(),
            Topic({"the wrapper": type(ranks).__name__, **ranks.settings()}, "Wrap the model alike on every rank."),
            Topic(self._optimizers(), _SAME_OPTIMIZER),
            Topic(_layouts(trained), "Build, cast and wrap the model alike on every rank."),
            Topic(self._order(), "This optimizer goes by it. Do not take the parameters from a set."),
            Topic(unsharded, _SAME_VALUES),
        ]
        compare(topics, ranks.rank, ranks.size, largest)
        for what, sums in values.items():
            if replicas.shards_differ({slot: sums[slot] for slot in trained if slot.sharded}, ranks.size, largest):
                raise UnsupportedError(
                    f"The ranks disagree on {what} of parameters whose shards they replicate. Nothing was changed. "
                    f"{_SAME_VALUES}"
                )

    def _step_topics(self) -> list[Topic]:
        progress = {
            "the number of updates": self.skips.updates,
            "the number of skips in a row": self.skips.skips_in_a_row,
            "the number of micro-batches in the open window": self.state.window.pending,
        }
        arguments = {
            **self.arguments,
            "accumulation_steps": self.state.accumulation_steps,
            "loss_scale": self.scale.describe(),
            "max_grad_norm or clip": self.clipper.describe(),
            "scheduler": self._schedulers(),
        }
        hooks = {
            "hooks with before_update": "some" if self.hooks.before_update else "none",
            "hooks of the class AssertTrained": sum(isinstance(hook, AssertTrained) for hook in self.hooks.all),
        }
        return [
            Topic(progress, "Load the same checkpoint on every rank."),
            Topic(arguments, "Build the step with the same arguments on every rank."),
            Topic(hooks, "Such a hook makes the ranks communicate. Give it to all, and let it look at its rank."),
        ]

    def _schedulers(self) -> list[str]:
        """Describes the schedulers, and torch's own with their numbers. Others' effects show in each update's rate."""
        found = []
        for each in map(frameworks.bare_scheduler, self.schedulers.all):
            if isinstance(each, LRScheduler):
                is_torchs = type(each).__module__ == LRScheduler.__module__
                numbers = {name: v for name, v in vars(each).items() if is_torchs and type(v) in (int, float)}
                listed = ", ".join(f"{name}={as_setting(numbers[name])}" for name in sorted(numbers) if name[0] != "_")
                found.append(f"{type(each).__name__}({listed})")
        return sorted(found)

    def _state_of(self, slot: Slot) -> list[Tensor]:
        """The optimizer's state to compare. It is none unless that is torch's, as others may keep state per rank."""
        state = self.parameters.state_of(slot) if is_torchs(self.parameters.owners[slot.group]) else {}
        return [state[key] for key in sorted(state) if isinstance(state[key], Tensor)]

    def _optimizers(self) -> dict[str, object]:
        parameters, found = self.parameters, dict[str, object]()
        firsts: dict[int, Slot] = {}
        for slot in self.ranks.slots:
            first = firsts.setdefault(slot.group, slot)
            found[f"the optimizer of {slot.name}"] = type(parameters.owners[slot.group]).__name__
            found[f"requires_grad of {slot.name}"] = slot.in_model.requires_grad
            found[f"storage for {slot.name}"] = slot.storage
            found[f"no_decay for {slot.name}"] = not slot.decays
            found[f"the parameter group of {slot.name}"] = f"that of {first.name}"
        for index, first in firsts.items():
            options = _options(parameters.owners[index], parameters.groups[index])
            found |= {f"the optimizer's {name} for {first.name}": value for name, value in options.items()}
        return found

    def _order(self) -> dict[str, object]:
        """The parameters' order, where it matters: ZeRO deals them out by it, and LBFGS joins them into one vector."""
        matters = self.state.reevaluates or any(map(torch_internals.is_zero_redundancy, self.parameters.optimizers))
        slots = self.parameters.slots if matters else ()
        return {f"the order of the optimizer's parameters, at place {place}": s.name for place, s in enumerate(slots)}


def _layouts(slots: list[Slot]) -> dict[str, object]:
    found: dict[str, object] = {}
    for place, slot in enumerate(slots):
        source = slot.in_model
        found[f"the shape of {slot.name}"] = tuple(source.shape)
        found[f"the dtype of {slot.name}"] = source.dtype
        found[f"the type of device of {slot.name}"] = torch_internals.local(source).device.type
        found[f"the strides of {slot.name}"] = [s for s, n in zip(source.stride(), source.shape, strict=True) if n > 1]
        found[f"the sharding of {slot.name}"] = replicas.shard_of(slot).layout or None
        found[f"the place of {slot.name} in the model"] = place
    return found


def _options(optimizer: Optimizer, group: Group) -> Mapping[str, object]:
    names = optimizer.defaults if is_torchs(optimizer) else _COMMON_OPTIONS
    return {name: as_setting(group[name]) for name in names if name in group}


def as_setting(value: object) -> object:
    """A value as the ranks compare it, without a tensor's device, an object's address or a number's last bits."""
    if isinstance(value, tuple | list):
        return f"({', '.join(str(as_setting(each)) for each in value)})"
    if value is None or isinstance(value, bool | str):
        return value
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    return f"{float(value):.12g}" if is_number else f"a {type(value).__name__}"  # type: ignore[arg-type]
