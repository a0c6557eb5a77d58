"""The optimizers' state, by parameter name rather than by index.

It is read and written in place, not through `Optimizer.load_state_dict`: that rounds state to 16-bit parameters, and
replaces the dicts that wrappers such as SAM share with their inner optimizer.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep._log import Log
from ampstep.checkpoint import moments, tensors
from ampstep.checkpoint.outline import damaged, field, mismatch, seal, section, unseal, without_empty
from ampstep.checkpoint.section import Draft, Saved, Section
from ampstep.compat import torch_internals
from ampstep.compat.dcp_template import as_template
from ampstep.compat.optimizers import needs_closure, state_holders
from ampstep.compat.torch_internals import local
from ampstep.engines.state_formats import StateFormats
from ampstep.storage.moments import PAIR, Moment, dtype_of
from ampstep.tensors.precision import at_least_fp32
from ampstep.tensors.tables import FP32
from ampstep.weights.optimizer_files import EXTRAS, without_masters
from ampstep.weights.parameters import Group, ParameterSet, Slot
from ampstep.weights.state_probe import StateProbe, has_shape_of
from ampstep.weights.step_weights import StepWeights

# These options say how an optimizer runs on this machine, not what it computes, so the loading run keeps its own.
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")
_PARAMETER_KEY, _STATE_KEY = "parameter", "optimizer_state"


class OptimizerSection(Section):
    """Saves and loads `optimizer_state` and `run.optimizers`."""

    def __init__(self, parameters: ParameterSet, weights: StepWeights, compact: StateFormats, log: Log) -> None:
        self._parameters, self._weights, self._compact, self._log = parameters, weights, compact, log

    def save(self, draft: Draft) -> None:
        draft.run["optimizers"] = _describe_optimizers(self._parameters)
        if draft.has_optimizer_state:
            draft.state["optimizer_state"] = _save_states(self._parameters, self._compact, draft, self._log)

    def prepare_load(self, saved: Saved) -> Callable[[], None]:
        if not saved.has_optimizer_state:
            return lambda: None
        parameters, weights, compact = self._parameters, self._weights, self._compact
        run, states, names = saved.run, section(saved.state, "optimizer_state"), saved.names
        described, entries, places = run["optimizers"], [], {}
        dtypes = {each["name"]: each["dtype"] for each in run["parameters"]}
        for slot, level, holder, group in _entries(parameters, described):
            key = _key(names[slot], level)
            places[key] = holder, slot.parameter
            if key not in states and holder is not parameters.owners[slot.group]:
                raise mismatch(
                    f"optimizer_state.{key} is missing",
                    "A ZeroRedundancyOptimizer's state is spread over the ranks: load each rank's own file, or use "
                    "torch.distributed.checkpoint.",
                )
            entry, has_rule = field(states, key, "optimizer_state"), bool(compact.kinds(slot))
            entries.append((slot, holder, group, *_checked_entry(entry, slot, key, has_rule)))

        keys = {(_PARAMETER_KEY, name): slot.parameter for slot, name in names.items()}

        def referenced(value: Any) -> Any:
            if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _STATE_KEY:
                holder, parameter = places[value[1]]
                return holder.state[parameter]
            return value

        def load() -> None:
            for optimizer, found in zip(parameters.optimizers, described, strict=True):
                options = [group["options"] for group in found["groups"]]
                _load_options(optimizer.param_groups, options, parameters.slots[0].parameter.device)
                for holder, shared in zip(_holders(optimizer, found), found["shared_state"], strict=True):
                    for key in [key for key in holder.state if not isinstance(key, Tensor)]:
                        del holder.state[key]
                    holder.state.update(_rekeyed(copy.deepcopy(shared), keys))
            for slot, holder, group, shaped, rest in entries:
                kinds = compact.kinds(slot) if slot.storage or "scales" in rest else {}
                _load_entry(slot, holder, group, shaped, rest, dtypes[names[slot]], kinds)
                compact.fit([slot])
            for optimizer, found in zip(parameters.optimizers, described, strict=True):
                if found["extras"]:
                    extras = _replaced(_rekeyed(copy.deepcopy(found["extras"]), keys), referenced)
                    with (
                        weights.fp32_weights()
                    ):  # Outside this block, torch would round the state to the weights' dtype.
                        optimizer.load_state_dict(optimizer.state_dict() | extras)
            parameters.refresh()

        return load


def _describe_optimizers(parameters: ParameterSet) -> list[dict[str, Any]]:
    """The value of `run.optimizers`, which has all of each optimizer but its state per parameter."""
    keys = {slot.parameter: (_PARAMETER_KEY, slot.name) for slot in parameters.slots}
    # A wrapper's `state_dict()` often repeats the state of the optimizers in its list, which must not be saved twice.
    direct = [each for optimizer in parameters.optimizers for each in state_holders(optimizer, in_containers=False)]
    references = {
        id(holder.state[slot.parameter]): (_STATE_KEY, _key(slot.name, level))
        for slot, level, holder, _ in _entries(parameters)
        if holder not in direct and holder.state.get(slot.parameter)
    }
    return [
        {
            "classes": [type(holder).__name__ for holder in _holders(optimizer)],
            "groups": [
                {"size": len(group["params"]), "options": {k: v for k, v in group.items() if k not in _LOCAL_OPTIONS}}
                for group in optimizer.param_groups
            ],
            "shared_state": [
                _rekeyed({key: value for key, value in holder.state.items() if not isinstance(key, Tensor)}, keys)
                for holder in _holders(optimizer)
            ],
            "extras": _rekeyed(_replaced(_extras(optimizer), lambda each: references.get(id(each), each)), keys),
        }
        for optimizer in parameters.optimizers
    ]


def _rekeyed(value: Any, keys: Mapping[Any, Any]) -> Any:
    """`value` with `keys` replaced. A parameter cannot be saved as a dict's key: it would load as another tensor."""
    if type(value) is not dict:
        return value
    return {keys.get(key, key): _rekeyed(item, keys) for key, item in value.items()}


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` with `replace` applied to all that it holds in dicts, lists and tuples."""
    if (new := replace(value)) is not value:
        return new
    if type(value) is dict:
        return {key: _replaced(item, replace) for key, item in value.items()}
    return type(value)(_replaced(item, replace) for item in value) if type(value) in (list, tuple) else value


def _holders(optimizer: Optimizer, saved: Mapping[str, Any] | None = None) -> list[Optimizer]:
    """The optimizers whose state is in a checkpoint. `saved` is the entry of `run.optimizers` that is being loaded."""
    # ZeRO's own `state` is only for consolidating. Leaving it out lets checkpoints move to and from a plain optimizer.
    direct, every = (
        [each for each in state_holders(optimizer, in_containers) if not torch_internals.is_zero_redundancy(each)]
        for in_containers in (False, True)
    )
    # An earlier release's checkpoint does not list the optimizers in a container. Their state is in its `extras`.
    return direct if saved is not None and len(saved["classes"]) == len(direct) else every


def _extras(optimizer: Optimizer) -> dict[str, Any]:
    """What a subclass or a hook adds to `optimizer.state_dict()`."""
    # `Optimizer.state_dict` fails on a wrapper that never called `Optimizer.__init__`.
    has_none = type(optimizer).state_dict is Optimizer.state_dict and not torch_internals.takes_hooks(optimizer)
    if has_none or torch_internals.is_zero_redundancy(optimizer):
        return {}
    with without_masters([optimizer], kind=None):
        saved = optimizer.state_dict()
    return {key: value for key, value in saved.items() if key not in ("state", "param_groups", EXTRAS)}


def _entries(
    parameters: ParameterSet, described: Sequence[Mapping[str, Any]] = ()
) -> Iterator[tuple[Slot, int, Optimizer, Group]]:
    """Yields each slot with every optimizer that may have state for it, and that optimizer's level and group.

    Under ZeRO, a rank has state only for its own share of the parameters.
    """
    slots = {slot.parameter: slot for slot in parameters.slots}
    for optimizer, saved in zip_longest(parameters.optimizers, described):
        for level, holder in enumerate(_holders(optimizer, saved)):
            for group in holder.param_groups:
                yield from ((slots[p], level, holder, group) for p in group["params"] if p in slots)


def _key(name: str, level: int) -> str:
    return f"{name}@{level}" if level else name


def _save_states(parameters: ParameterSet, compact: StateFormats, draft: Draft, log: Log) -> dict[str, Any]:
    probe, saved = StateProbe(), {}
    # No template can foresee the state of LBFGS or of a wrapper, so that goes inside the seal unless it is sharded.
    opaque = [
        holder
        for optimizer in parameters.optimizers
        for holder in _holders(optimizer)
        if needs_closure(holder) or len(state_holders(holder)) > 1
    ]
    for slot, level, holder, group in _entries(parameters):
        state = holder.state.get(slot.parameter) or {}
        kinds = compact.kinds(slot) if slot.storage else {}
        state, scales, copies, paired = moments.to_save(state, slot, kinds)
        sealed = holder in opaque and not slot.sharded
        shaped = {k: v for k, v in state.items() if not sealed and has_shape_of(v, slot.parameter, k)}
        rest = {
            "order": list(state),
            "dtypes": {key: str(value.dtype) for key, value in shaped.items()},
            "values": {key: value for key, value in state.items() if key not in shaped},
            "cuts": {k: _cuts(v) for k, v in state.items() if k not in shaped and torch_internals.is_dtensor(v)},
        }
        if scales:
            rest["scales"] = scales
        if paired:
            rest["paired"], draft.run["has_pairs"] = paired, True
        if state or sealed or not slot.in_model.requires_grad:
            offered = {
                key: value if key in copies and local(value).is_cpu else draft.on_cpu(value)
                for key, value in shaped.items()
                if key not in paired[1:]
            }
            offered |= {key: offered[first] for first, key in pairwise(paired)}  # `torch.save` writes it once.
        else:
            offered = probe.placeholders(holder, group, slot, {key: dtype_of(kind) for key, kind in kinds.items()})
        if draft.is_fresh:
            offered |= {
                key: as_template(offered[key].clone() if key in paired else offered[key])
                for key in kinds
                if key in offered
            }
        key = _key(slot.name, level)
        saved[key] = without_empty({"tensors": offered, "rest": seal(rest, f"optimizer_state.{key}", log)})
    return saved


def _cuts(tensor: Any) -> list[int]:
    return [getattr(placement, "dim", -1) for placement in tensor.placements]


def check_optimizers(parameters: ParameterSet, described: list[dict[str, Any]]) -> None:
    if len(described) != len(parameters.optimizers):
        raise mismatch(f"it has {len(described)} optimizers, and the step has {len(parameters.optimizers)}")
    for optimizer, saved in zip(parameters.optimizers, described, strict=True):
        classes = [type(holder).__name__ for holder in _holders(optimizer, saved)]
        if saved["classes"] != classes:
            raise mismatch(f"its optimizer is {' around '.join(saved['classes'])}, not {' around '.join(classes)}")
        sizes, own = [group["size"] for group in saved["groups"]], [len(g["params"]) for g in optimizer.param_groups]
        if sizes != own:
            raise mismatch(
                f"its optimizer has parameter groups of sizes {sizes}, and this one of {own}",
                "Build the same groups before loading, including any that add_param_group added.",
            )


def _checked_entry(entry: Any, slot: Slot, key: str, has_rule: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    path = f"optimizer_state.{key}"
    rest = unseal(field(entry, "rest", path), f"{path}.rest")
    offered = section(entry, "tensors", path)
    if set(rest["order"]) != {*rest["dtypes"], *rest["values"]}:
        raise damaged(f"{path}.rest.order does not list the entries that are there")
    shaped, compact = {}, section(rest, "scales", f"{path}.rest")
    for name, scales in compact.items():
        moments.check_scales(scales, rest["dtypes"].get(name), slot, f"{path}.rest.scales.{name}")
    for name, dtype in rest["dtypes"].items():
        if dtype in ("torch.int8", "torch.uint8") and has_rule and name not in compact:
            raise damaged(f"{path}.rest.scales.{name} is missing")
        if name not in offered:
            raise damaged(
                f"{path}.tensors.{name} is missing. torch.distributed.checkpoint loads only state that the step can "
                "foresee: unfreeze the parameter for loading, or take one update first"
            )
        shaped[name] = tensors.checked(offered[name], slot, f"{path}.tensors.{name}", dtype, name in compact)
    return shaped, rest


def _load_options(groups: list[Group], options: list[dict[str, Any]], device: torch.device) -> None:
    written: dict[Tensor, Tensor] = {}
    for group, saved in zip(groups, options, strict=True):
        for name, value in saved.items():
            current = group.get(name)
            if isinstance(current, Tensor) and isinstance(value, Tensor | float):
                # Compiled code may hold a tensor lr, so it is written in place, unless groups that share it differ.
                new = torch.as_tensor(value, dtype=current.dtype, device=current.device)
                fits = new.shape == current.shape and torch.equal(written.setdefault(current, new), new)
                group[name] = current.copy_(new) if fits else new.clone()
            elif isinstance(value, Tensor) and value.ndim:
                group[name] = value.to(device, copy=True)
            else:
                group[name] = copy.deepcopy(value)


def _load_entry(
    slot: Slot,
    holder: Optimizer,
    group: Group,
    shaped: dict[str, Tensor],
    rest: dict[str, Any],
    saved_dtype: str,
    kinds: Mapping[str, int],
) -> None:
    """Replaces one parameter's state. If either run is compact, `kinds` has the format that each moment is to get."""
    old, device = holder.state.pop(slot.parameter, {}), local(slot.parameter).device
    counters_on_device = group.get("fused") or group.get("capturable")
    # State that had its parameter's dtype follows the parameter between fp32 and fp64, but never down to 16 bits.
    casts = {}
    if saved_dtype != str(slot.exact_dtype):
        casts[saved_dtype] = at_least_fp32(slot.exact_dtype)
    new: dict[str, Any] = {}
    scales = rest.get("scales", {})
    for key in rest["order"]:
        if key in scales or (key in shaped and key in kinds and shaped[key].dtype is torch.float32):
            part = PAIR[key] if key in rest.get("paired", ()) else 0
            moment = moments.loaded(shaped[key], scales.get(key), rest["dtypes"][key], slot, kinds.get(key, FP32), part)
            (moment if key in kinds else Moment(moment.values.to(slot.exact_dtype))).put(new, key, slot)
            continue
        if key in shaped and type(local(shaped[key])) is not Tensor:
            value = tensors.moved_with_class(shaped[key], slot)
        elif key in shaped:
            value = tensors.placed_like(shaped[key], slot, casts.get(str(shaped[key].dtype), shaped[key].dtype))
        elif key in rest["cuts"]:
            value = _distributed(rest["values"][key], rest["cuts"][key], slot)
        elif key in ("step", "mu_product"):
            value = _moved(rest["values"][key], device if counters_on_device else torch.device("cpu"), {})
        else:
            value = _moved(rest["values"][key], device, casts)
        kept = old.get(key)
        if isinstance(kept, Tensor) and not slot.sharded and kept.is_cpu and kept.is_shared():
            value = kept.copy_(value)  # Hogwild workers hold the same tensor.
        new[key] = value
    if new:
        holder.state[slot.parameter] = new


def _moved(value: Any, device: torch.device, casts: Mapping[str, torch.dtype]) -> Any:
    if isinstance(value, Tensor) and type(value) is not Tensor:
        return torch_internals.copy_to(value, device)
    if isinstance(value, Tensor):
        return value.to(device, casts.get(str(value.dtype), value.dtype), copy=True)
    if type(value) is dict:
        return {key: _moved(item, device, casts) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device, casts) for item in value)
    return copy.deepcopy(value)


def _distributed(whole: Tensor, cuts: list[int], slot: Slot) -> Tensor:
    """Shards factored state, such as Adafactor's, again. It was gathered to be saved."""
    if not slot.sharded:
        return whole.to(slot.parameter.device, copy=True)
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = slot.parameter.device_mesh  # type: ignore[attr-defined]
    cuts = cuts if len(cuts) == mesh.ndim else [-1] * mesh.ndim
    return distribute_tensor(whole.clone(), mesh, [Replicate() if cut < 0 else Shard(cut) for cut in cuts])
