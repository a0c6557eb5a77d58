"""The names of a model's tensors, and how to find a tensor again when a wrapper has changed its name."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampstep.compat.torch_internals import without_wrappers


def model_names(model: nn.Module | None) -> dict[Tensor, str]:
    return {} if model is None else stable_names(model, model.named_parameters())


def stable_names(model: nn.Module, named: Iterable[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """Names that are the same with and without DDP and torch.compile, so that checkpoints move between them."""
    prefixes = _ddp_prefixes(model)
    return {tensor: _stable(name, prefixes) for name, tensor in named}


def _ddp_prefixes(model: nn.Module) -> list[str]:
    wrappers = [name for name, module in model.named_modules() if isinstance(module, DistributedDataParallel)]
    return [f"{name}." if name else "" for name in wrappers]


def _stable(name: str, ddp_prefixes: list[str]) -> str:
    for prefix in ddp_prefixes:
        if name.startswith(f"{prefix}module."):
            name = prefix + name.removeprefix(f"{prefix}module.")
    return without_wrappers(name)


def is_outside_model(name: str) -> bool:
    """Whether the step made this name up, for a parameter that the model does not have."""
    return re.fullmatch(r"group\d+\.param\d+", name) is not None


def tied_names(model: nn.Module | None) -> dict[str, list[str]]:
    """For each parameter that the model has in several places, its first name mapped to its others."""
    if model is None:
        return {}
    prefixes, places = _ddp_prefixes(model), defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        places[parameter].append(_stable(name, prefixes))
    return {first: others for first, *others in places.values() if others}


def bare_names(names: Iterable[str]) -> dict[str, str]:
    """Each of a model's names, mapped to what it would be without wrappers.

    DDP and `nn.DataParallel` have one child, `module`. A real child of that name is kept if it has a sibling among
    `names`, so two tensors never get one bare name.
    """
    paths = {name: tuple(without_wrappers(name).split(".")) for name in names}
    inside = [path for name, path in paths.items() if not is_outside_model(name)]
    real = {path[:at] for path in inside for at, part in enumerate(path) if part != "module" or at == len(path) - 1}
    return {
        name: ".".join(part for at, part in enumerate(path) if part != "module" or path[:at] in real)
        for name, path in paths.items()
    }


def matching_names(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Maps each of the `saved` names to the one of `own` that differs from it only by wrappers, if there is one."""
    by_bare = {bare: name for name, bare in bare_names(own).items()}
    return {name: by_bare[bare] for name, bare in bare_names(saved).items() if bare in by_bare}
