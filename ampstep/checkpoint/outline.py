"""Sealed parts of a checkpoint: a pair of an outline and a value.

The outline lists every field with its kind, so that damage is found by name even in the state of a scheduler, an
optimizer or a hook that the library knows nothing about. And `torch.distributed.checkpoint` stores a tuple whole,
so it needs no template for what is inside.
"""

import copy
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ampstep._log import Log
from ampstep.compat import torch_internals
from ampstep.errors import CheckpointError

Sealed = tuple[dict[str, str], Any]

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy on the CPU: saving takes no device memory, and training may go on while the copy is written."""
    return torch_internals.copy_to(tensor.detach(), torch.device("cpu"))


def seal(value: Any, path: str, log: Log) -> Sealed:
    plain = _plain(value, path, log)
    return dict(_outline(plain, "")), plain


def _plain(value: Any, path: str, log: Log) -> Any:
    """A deep copy that `torch.load(weights_only=True)` accepts."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return snapshot(torch_internals.gathered(value))
    if isinstance(value, np.generic):  # A learning rate may come from a function such as np.cos.
        return value.item()
    if isinstance(value, Mapping):
        items = {_plain(key, path, log): _plain(item, f"{path}.{key}", log) for key, item in value.items()}
        if isinstance(value, Counter):
            return Counter(items)
        return OrderedDict(items) if isinstance(value, OrderedDict) else items
    if type(value) in (list, tuple, set):
        return type(value)(_plain(item, path, log) for item in value)
    log.warn_once(
        f"unsafe {path}",
        f"The checkpoint's {path} holds a {type(value).__name__}, which torch.load(weights_only=True) refuses unless "
        "it is allowed with torch.serialization.add_safe_globals. Tensors, numbers, strings, lists and dicts load.",
    )
    return copy.deepcopy(value)


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` accepts `value` once it is sealed."""
    if isinstance(value, Mapping):
        return all(map(is_plain, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in _PLAIN or isinstance(value, Tensor | np.generic)


def _outline(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        yield path, "a dict"
        for key, item in value.items():
            yield from _outline(item, f"{path}.{key}")
    elif isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        if all(isinstance(item, int | float) for item in value):
            yield path, f"a list of {len(value)} numbers"
        else:
            yield path, f"a list of {len(value)}"
            for index, item in enumerate(value):
                yield from _outline(item, f"{path}[{index}]")
    else:
        yield path, describe(value)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} {'meta ' if value.is_meta else ''}tensor of shape {tuple(value.shape)}"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "a number"
    return "None" if value is None else f"a {type(value).__name__}"


def unseal(sealed: object, path: str) -> Any:
    if not (isinstance(sealed, tuple | list) and len(sealed) == 2 and isinstance(sealed[0], Mapping)):
        raise damaged(f"{path} is {describe(sealed)}, not a pair of an outline and a value")
    expected, found = sealed[0], dict(_outline(sealed[1], ""))
    for field, kind in expected.items():
        if field not in found:
            raise damaged(f"{path}{field} is missing")
        if not isinstance(kind, str) or found[field] != kind:
            raise damaged(f"{path}{field} is {found[field]}, and was saved as {kind}")
    for field in sorted(found.keys() - expected.keys()):
        raise damaged(f"{path}{field} is not in the outline that was saved with it")
    return sealed[1]


def without_empty(container: dict[str, Any]) -> dict[str, Any]:
    """Drops empty dicts. The format has none, since a distributed checkpoint loses them when it becomes one file."""
    return {key: value for key, value in container.items() if not (isinstance(value, dict) and not value)}


def section(container: Mapping[str, Any], key: str, path: str = "") -> Mapping[str, Any]:
    """The dict under `key`, or an empty one if `without_empty` has left it out."""
    found = container.get(key, {})
    if not isinstance(found, Mapping):
        raise damaged(f"{path}{'.' if path else ''}{key} is {describe(found)}, not a dict")
    return found


def field(container: object, key: str, path: str = "") -> Any:
    if not isinstance(container, Mapping):
        raise damaged(f"{path or 'it'} is {describe(container)}, not a dict")
    if key not in container:
        raise damaged(f"{path}{'.' if path else ''}{key} is missing")
    return container[key]


def check_count(run: Mapping[str, Any], name: str, least: int = 0, optional: bool = False) -> None:
    value = field(run, name, "run")
    if not (optional and value is None) and (type(value) is not int or value < least):
        raise damaged(f"run.{name} is {value!r}")


def damaged(what: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged or incomplete: {what}. Nothing was loaded.")


def mismatch(what: str, fix: str = "Build the step as it was built for that run.") -> CheckpointError:
    return CheckpointError(f"The checkpoint does not fit: {what}. {fix} Nothing was loaded.")
