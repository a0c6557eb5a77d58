"""What `optimizer.state_dict()` gives under a step: moments that any run can load, and the masters."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import is_dtensor, local, spread_like
from ampstep.storage.moments import Moment
from ampstep.storage.split import LOW_DTYPES
from ampstep.tensors.offload import host_of, is_offloaded
from ampstep.tensors.precision import HALF_DTYPES
from ampstep.tensors.shards import named_shard, shard_name
from ampstep.tensors.spill import spilled
from ampstep.tensors.tables import BF16, FP32
from ampstep.weights import low_bits
from ampstep.weights.kept import kept_with
from ampstep.weights.parameters import Slot
from ampstep.weights.saved_master import SavedMaster
from ampstep.weights.state_probe import trial_state

if TYPE_CHECKING:
    from ampstep.weights.step_weights import StepWeights

MASTER = "master"
"""The key in a parameter's state. torch's helpers for distributed checkpoints keep nothing but state and groups."""
EXTRAS = "ampstep"
"""The key beside `state`. It has the parameters' names, and the masters of those that have no state yet."""

# `Optimizer.load_state_dict` rounds each tensor to its parameter's dtype, unless it is under this key.
_UNROUNDED, _LOW = "step", "low"
_CPU = torch.device("cpu")
_ATTRIBUTE, _EXACT_STATE = "_ampstep_masters", "_ampstep_exact_state"


class Form(NamedTuple):
    """How `optimizer.state_dict()` gives the state."""

    kind: int | None = FP32
    """The format that compact moments are given in. With `None` they stay as they are stored."""
    folder: str | os.PathLike[str] | None = None
    """Where the widened copies of moments that are on the CPU are kept, if not in memory."""
    has_masters: bool = True
    keeps_split: bool = False
    """Whether a split master that is not sharded is given as its low bits, with the checksum of its weight."""


SMALL = Form(BF16, keeps_split=True)
"""A form that loses nothing, and in which a save takes 2 bytes for each compact moment and nothing else."""


class OptimizerFiles:
    """Stands in for one optimizer's `state_dict` and `load_state_dict`, and outlives the step.

    Hooks could not do it, since many optimizers override these methods and call none.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        # The reference is weak, or a deleted optimizer would keep its memory until the cycle collector runs.
        self._optimizer = weakref.ref(optimizer)
        self.newest_step: Callable[[], StepWeights | None] = lambda: None
        self.names: dict[Tensor, str] = {}
        self.moment_keys: tuple[str, ...] = ()
        """The keys of the state that may be compact, if a step has ever made it so."""
        self.loading: Sequence[object] = ()
        """The hooks with which the newest step loads compact state."""
        self.form = Form()

    @staticmethod
    def of(optimizer: Optimizer) -> OptimizerFiles:
        found: OptimizerFiles | None = vars(optimizer).get(_ATTRIBUTE)
        if found is None:
            found = vars(optimizer)[_ATTRIBUTE] = OptimizerFiles(optimizer)
            for name in ("state_dict", "load_state_dict"):
                vars(optimizer)[name] = partial(getattr(found, name), vars(optimizer).get(name))
        return found

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return OptimizerFiles, (self._optimizer(),)

    def _original(self, name: str, replaced: Callable[..., Any] | None) -> Callable[..., Any]:
        optimizer = self._optimizer()
        return replaced or partial(getattr(type(optimizer), name), optimizer)

    def _parameters(self) -> list[Tensor]:
        optimizer: Any = self._optimizer()
        return [each for group in optimizer.param_groups for each in group["params"]]

    def state_dict(self, replaced: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        self.newest_step()  # An unpickled step is built here.
        saved = self._original("state_dict", replaced)(*args, **kwargs)
        if not isinstance(saved, dict):
            return saved
        parameters, has_copies = self._parameters(), False
        if self.moment_keys and (kind := self.form.kind) is not None:
            has_copies = self._widen_moments(saved["state"], zip(state_keys(saved), parameters, strict=True), kind)
        if not self.form.has_masters:
            # No two saves are then alike, so the file that has the masters can tell which one it belongs to.
            return saved | {EXTRAS: {"save": uuid.uuid4().hex}}
        found = (_entry_for(each, self.form.keeps_split) for each in parameters)
        masters = {place: entry for place, entry in enumerate(found) if entry is not None}
        if not masters:
            saved |= {"state": _on_the_cpu(saved["state"])} if has_copies else {}
            # A master of 16 bits has nothing to save. The mark tells that from a state whose masters were left out.
            return saved | {EXTRAS: {"complete": True}} if any(map(_has_master, parameters)) else saved
        keys, apart = state_keys(saved), {}
        is_usual = isinstance(saved.get("state"), dict) and len(keys) == len(parameters)
        states = _without_masters(saved["state"]) if is_usual else {}
        # Adam takes a state that has no `step` for damage, so only an optimizer that keeps none gets one made up.
        keeps_none = is_usual and not states and self._is_stateless()
        for place, entry in masters.items():
            state = states.get(keys[place], {}) if is_usual else None
            if isinstance(state, dict) and (state or (keeps_none and parameters[place].requires_grad)):
                states[keys[place]] = {**state, MASTER: entry}
                has_copies |= _UNROUNDED in entry and entry[_UNROUNDED].is_cpu
            else:
                apart[str(place)] = entry.get(_UNROUNDED, entry)
        states = _on_the_cpu(states) if has_copies else states
        for state in states.values():
            _let_master_carry(state)
        extras = {"names": [self.names.get(each) for each in parameters], **({"masters": apart} if apart else {})}
        saved.update({"state": states} if is_usual else {}, **{EXTRAS: extras})
        return saved

    def _widen_moments(self, states: dict[Any, Any], parameters: Iterable[tuple[Any, Tensor]], kind: int) -> bool:
        """Returns whether any has been copied."""
        to_spill, folder, has_copies = [], self.form.folder, False
        for index, parameter in (each for each in parameters if each[0] in states):
            state, slot = dict(states[index]), Slot("", parameter, parameter, is_dtensor(parameter))
            states[index] = state
            for key, moment in ((key, each) for key in self.moment_keys if (each := Moment.find(state, key))):
                if moment.kind in (FP32, kind):
                    moment.put(state, key, slot)
                    continue
                has_copies = True
                if folder is not None and _is_on_host(moment.values, slot) and moment.values.numel():
                    to_spill.append((state, key, moment, slot))
                else:
                    # The copies go to the CPU, except for shards that an integration's framework is to gather.
                    home = host_of(moment.values) if slot.sharded and not self.form.has_masters else _CPU
                    moment.converted(moment.values, kind, home).put(state, key, slot)
        if folder is not None and to_spill:
            widened = (moment.converted(moment.values, kind, _CPU).values for _, _, moment, _ in to_spill)
            for (state, key, _, slot), values in zip(to_spill, spilled(widened, folder), strict=True):
                Moment(values).put(state, key, slot)
        return has_copies

    def _is_stateless(self) -> bool:
        optimizer: Any = self._optimizer()
        return all(trial_state(optimizer, group, (2, 2), torch.float32) == {} for group in optimizer.param_groups)

    def load_state_dict(self, replaced: Callable[..., Any] | None, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        step, masters = self.newest_step(), masters_in(state_dict) if isinstance(state_dict, Mapping) else {}
        if isinstance(state_dict, Mapping) and (masters or EXTRAS in state_dict):
            state_dict = {key: value for key, value in state_dict.items() if key != EXTRAS}
            if isinstance(states := state_dict.get("state"), Mapping):
                state_dict["state"] = _without_masters(states)
        result = self._original("load_state_dict", replaced)(state_dict, *args, **kwargs)
        if step is not None and masters:
            step.before_load()
        for place, parameter in enumerate(self._parameters() if masters else ()):
            _offer(parameter, masters.get(place))
        return result


def _is_on_host(values: Tensor, slot: Slot) -> bool:
    return values.is_cpu or (is_offloaded(values) and not slot.sharded)


def has_had_a_step(optimizer: Optimizer) -> bool:
    return _ATTRIBUTE in vars(optimizer)


def without_masters(
    optimizers: Iterable[Optimizer], kind: int | None = FP32, folder: str | os.PathLike[str] | None = None
) -> AbstractContextManager[None]:
    """A block for a checkpoint that has another place for the masters."""
    return in_form(optimizers, Form(kind, folder, has_masters=False))


@contextmanager
def in_form(optimizers: Iterable[Optimizer], wanted: Form) -> Iterator[None]:
    before = {each: each.form for each in map(OptimizerFiles.of, optimizers)}
    try:
        for each in before:
            each.form = wanted
        yield
    finally:
        for each, form in before.items():
            each.form = form


def state_keys(saved: Mapping[str, Any]) -> list[Any]:
    """Each parameter's key in `saved["state"]`: its index, or its name if torch's helpers have saved it."""
    groups = saved.get("param_groups")
    is_usual = isinstance(groups, list | tuple) and all(isinstance(each, Mapping) for each in groups)
    return [key for group in groups for key in group.get("params", ())] if groups and is_usual else []


class FiledMaster(NamedTuple):
    """A master in an optimizer's saved state: fp32 values, or with `bits` the low bits of a split one."""

    values: Tensor
    bits: int | None = None
    checksum: int | None = None

    @staticmethod
    def of(entry: object) -> FiledMaster | None:
        if isinstance(entry, Mapping) and _LOW in entry:
            return FiledMaster(entry[_LOW][_UNROUNDED], entry["bits"], entry["checksum"])
        values = entry.get(_UNROUNDED) if isinstance(entry, Mapping) else entry
        return FiledMaster(values) if isinstance(values, Tensor) else None


def masters_in(saved: Mapping[str, Any]) -> dict[int, FiledMaster]:
    """The masters in an optimizer's saved state, by the parameters' places in the optimizer."""
    apart = saved.get(EXTRAS, {}).get("masters", {})
    found = {int(place): master for place, entry in apart.items() if (master := FiledMaster.of(entry)) is not None}
    states = saved.get("state")
    for place, key in enumerate(state_keys(saved)) if isinstance(states, Mapping) else ():
        # A distributed checkpoint that was converted to one file has turned the indices into text.
        if (values := _master_in(saved["state"].get(key) or saved["state"].get(str(key)))) is not None:
            found[place] = values
    return found


def _on_the_cpu(value: Any) -> Any:
    """torch's helpers refuse a state on two devices. So where a part has been copied to the CPU, the rest follows."""
    if type(value) is dict:
        return {key: _on_the_cpu(each) for key, each in value.items()}
    if is_dtensor(value):
        return spread_like(local(value).cpu(), value)
    return value.cpu() if type(value) is Tensor and value.ndim else value


def _let_master_carry(state: Any) -> None:
    """Lets the master carry the exact state past the rounding of an optimizer that loads it before it has a step.

    `torch.save` writes each piece of memory once, and distributed checkpoints leave a tensor's attributes out.
    """
    if (master := _master_in(state)) is not None and not is_dtensor(master.values):
        exact = {key: each for key, each in state.items() if type(each) is Tensor and each.is_floating_point()}
        setattr(master.values, _EXACT_STATE, exact)


def _exact_state(state: object) -> dict[str, Tensor]:
    return {} if (master := _master_in(state)) is None else getattr(master.values, _EXACT_STATE, {})


def has_exact_state(state: dict[str, Any]) -> bool:
    return bool(_exact_state(state))


def restore_exact_state(optimizer: Optimizer) -> None:
    """Undoes that rounding, unless the optimizer has trained on since."""
    for state in getattr(optimizer, "state", {}).values():
        for key, exact in _exact_state(state).items():
            rounded: Any = dict.get(state, key)
            if getattr(rounded, "dtype", None) in HALF_DTYPES and torch.equal(exact.to(rounded), rounded):
                state[key] = exact.to(rounded.device, copy=True)


def take_from_state(optimizer: Optimizer) -> None:
    """Takes the masters out of the state of an optimizer that has loaded them before it had a step."""
    for parameter, state in list(getattr(optimizer, "state", {}).items()):
        if isinstance(state, dict) and isinstance(dict.get(state, MASTER), dict) and isinstance(parameter, Tensor):
            _offer(parameter, _master_in(state))
            del state[MASTER]
            if not state:
                del optimizer.state[parameter]


def _master_in(state: object) -> FiledMaster | None:
    entry = dict.get(state, MASTER) if isinstance(state, dict) else None
    return FiledMaster.of(entry) if isinstance(entry, Mapping) else None


def _without_masters(states: Mapping[Any, Any]) -> dict[Any, Any]:
    found = dict(states)
    for key, state in states.items():
        if isinstance(state, dict) and isinstance(dict.get(state, MASTER), Mapping):
            found[key] = {name: value for name, value in state.items() if name != MASTER}
            if not found[key]:
                del found[key]
    return found


def _has_master(parameter: Tensor) -> bool:
    return parameter.dtype in HALF_DTYPES and (kept := kept_with(parameter)) is not None and kept.master() is not None


def _entry_for(parameter: Tensor, keeps_split: bool) -> dict[str, Any] | None:
    """A whole master is given as it is, as torch gives its state. A split one is otherwise widened onto the host."""
    if (kept := kept_with(parameter)) is None:
        return None
    if parameter.dtype not in HALF_DTYPES:
        is_master = (master := kept.master()) is not None and master.is_swapped_in
        return {_UNROUNDED: parameter.detach()} if is_master else None
    if keeps_split and not is_dtensor(parameter):
        low_bits.settle(parameter)
        if (master := kept.master()) is not None and master.is_split and not master.is_swapped_in:
            saved = SavedMaster.of(master)
            if saved.values is None:
                return None
            if saved.bits:
                return {_LOW: {_UNROUNDED: saved.values.detach()}, "bits": saved.bits, "checksum": saved.checksum}
            return {_UNROUNDED: saved.values.detach()}
    if (values := low_bits.exact_values(parameter)).dtype is not torch.float32:
        return None
    if kept.stored is None or values.data_ptr() != kept.stored.data_ptr():
        values = values.to("cpu", torch.float32)
    return {_UNROUNDED: spread_like(values, parameter) if is_dtensor(parameter) else values.detach()}


@outside_inference_mode
def _offer(parameter: Tensor, master: FiledMaster | None) -> None:
    if master is None or master.values.shape != parameter.shape:
        return
    shard = None if is_dtensor(master.values) else shard_name(parameter)
    if (values := local(master.values) if shard is None else named_shard(master.values, shard)) is None:
        return
    if master.bits is None:
        dtype = torch.float16 if parameter.dtype is torch.float16 else torch.bfloat16
        low_bits.offer(parameter, SavedMaster(values.detach().to("cpu", torch.float32), dtype))
        return
    # The checksum is that of the whole bf16 weight. Under `fused=True`, torch has made fp32 of the low bits.
    checksum = master.checksum if shard is None and parameter.dtype is not torch.float16 else None
    low = values.detach().to("cpu", LOW_DTYPES[master.bits])
    low_bits.offer(parameter, SavedMaster(low, torch.bfloat16, checksum, is_recognisable=checksum is not None))
