"""Which optimizers can be compact, and what the user is told of the others."""

from collections.abc import Sequence

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ampstep._log import Log
from ampstep._validation import one_of
from ampstep.compat.optimizers import is_torchs
from ampstep.engines.rules import RULE_OF
from ampstep.engines.torch.trial import why_not_in_batches
from ampstep.errors import UnsupportedError
from ampstep.storage.compact import Storage, storage_of
from ampstep.storage.optimizers import narrowable
from ampstep.weights.parameters import ParameterSet

_FIX = "Use one that docs/compact.md lists, such as torch.optim's AdamW, Muon or Adafactor"


def moment_keys(optimizer: Optimizer) -> tuple[str, ...]:
    """The keys of the optimizer's state that may be stored in a compact format."""
    if (rule := RULE_OF.get(type(optimizer))) is not None:
        return rule.state
    return () if (known := narrowable(optimizer)) is None else known.keys


def checked_storages(
    storage: Storage | None, optimizers: Sequence[Optimizer], veto: str | None
) -> dict[Optimizer, Storage]:
    """Maps each optimizer that can be compact to `storage`. `veto` is a reason why none can be."""
    if storage is None:
        return {}
    if veto:
        raise UnsupportedError(f"storage={storage} cannot serve: {veto}. Leave storage out.")
    reasons = {optimizer: _why_not_compact(optimizer) for optimizer in optimizers}
    if all(reasons.values()):
        why = "; ".join(dict.fromkeys(map(str, reasons.values())))
        raise UnsupportedError(f"storage={storage} cannot serve: {why}. {_FIX}, or leave storage out.")
    return {optimizer: storage for optimizer, why in reasons.items() if not why}


def check_offload(offload: str | None, optimizers: Sequence[Optimizer], veto: str | None) -> None:
    """An optimizer that must see all its parameters at once would fill the device with its temporaries."""
    if one_of("offload", offload, (None, "state", "all")) is None:
        return
    if veto:
        raise UnsupportedError(f"offload={offload!r} cannot serve: {veto}. Leave offload out.")
    for why in filter(None, map(_why_not_compact, optimizers)):
        raise UnsupportedError(f"offload={offload!r} cannot serve: {why}. {_FIX}, or leave offload out.")


def warn_of_default_storage(parameters: ParameterSet, log: Log) -> None:
    """Names the optimizers that keep their storage, although the user has asked for another for their parameters."""
    storage, reasons = next(iter(parameters.storages.values()), None), []
    for optimizer in parameters.optimizers if storage is not None else ():
        slots = [] if optimizer in parameters.storages else parameters.slots_of([optimizer])
        if any(is_lazy(slot.in_model) or storage_of(storage, slot.name, slot.in_model) for slot in slots):
            reasons.append(str(_why_not_compact(optimizer)))
    if reasons:
        log.warn_once(
            "not compact",
            f"Some parameters keep the default storage for masters, state and gradients: {'; '.join(reasons)}. {_FIX}, "
            "or pass storage as a function that returns None for those parameters.",
        )


def _why_not_compact(optimizer: Optimizer) -> str | None:
    kind = type(optimizer)
    if kind in RULE_OF:
        return None
    name = f"{kind.__module__}.{kind.__qualname__}"
    if narrowable(optimizer) is None:
        return f"{name} is not among the classes that are known to update each parameter by itself, in plain tensors"
    why = None if is_torchs(optimizer) else why_not_in_batches(optimizer)
    return why and f"{name} cannot run on a few parameters at a time: {why}"
