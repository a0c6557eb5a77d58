"""Finding a tensor again when a wrapper around the model has changed its name."""

import re
from collections.abc import Iterable

from ampstep.compat.torch_internals import without_wrappers


def is_outside_model(name: str) -> bool:
    """Whether the step made this name up, for a parameter that the model does not have."""
    return re.fullmatch(r"group\d+\.param\d+", name) is not None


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
