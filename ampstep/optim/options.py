"""The keywords that a drop-in optimizer adds to torch's, and the checks that need no placed model."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ampstep._validation import one_of
from ampstep.compat import frameworks
from ampstep.compat.optimizers import checked_optimizers, needs_closure
from ampstep.engines.choice import ENGINES
from ampstep.engines.compact_optimizers import check_offload, checked_storages
from ampstep.errors import UnsupportedError
from ampstep.policies.clipping import make_clipper
from ampstep.storage.compact import Compact, Storage, parse_storage, storage_of
from ampstep.update.closures import checked_reevaluation

OPTIONS = [
    Parameter("storage", Parameter.KEYWORD_ONLY, default=None, annotation=str | Compact | None),
    Parameter("max_grad_norm", Parameter.KEYWORD_ONLY, default=None, annotation=float | None),
    Parameter("offload", Parameter.KEYWORD_ONLY, default=None, annotation=str | None),
    Parameter("engine", Parameter.KEYWORD_ONLY, default="auto", annotation=str),
]


def checked_options(plain: Optimizer, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {each.name: each.default for each in OPTIONS} | dict(given)
    if frameworks.bare_optimizer(plain) is not plain:
        raise TypeError(f"wrap needs the optimizer itself, got a {type(plain).__name__}. Wrap it before any tool does.")
    checked_optimizers([plain])
    make_clipper(None, options["max_grad_norm"])
    checked_reevaluation([plain], None, clips=options["max_grad_norm"] is not None, shared=False)
    one_of("engine", options["engine"], ENGINES)
    if options["offload"] == "all":
        raise UnsupportedError(f"offload='all' cannot work in an ordinary optimizer. Use 'state', or {_INSTEAD}")
    storage = without_grad_bits(parse_storage(options["storage"]))
    veto = "the optimizer re-evaluates the loss" if needs_closure(plain) else None
    checked_storages(storage, [plain], veto)
    check_offload(options["offload"], [plain], veto)
    return options


_INSTEAD = "ampstep.OptimizerStep, which takes the gradients during the backward pass."


def without_grad_bits(storage: Storage | None) -> Storage | None:
    """Refuses compact gradients. They need `.grad` to be freed, which would disarm the loop's own clip in silence."""
    if isinstance(storage, Compact) and storage.grad_bits != 32:
        raise UnsupportedError(
            f"grad_bits cannot work in an ordinary optimizer, since the loop owns .grad. Pass storage="
            f"'{storage.master_bits}/{storage.state_bits}', or use {_INSTEAD}"
        )
    if not callable(storage):
        return storage

    def checked(name: str, parameter: Tensor) -> Compact | None:
        without_grad_bits(found := storage_of(storage, name, parameter))
        return found

    return checked
