"""Backward passes that exchange gradients between ranks, as when a loss gathers its inputs from all of them."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ampstep.compat import torch_internals
from ampstep.compat.graph import nodes_of
from ampstep.gradients.closed_window import values_of

_COLLECTIVE = re.compile(r"all_?gather|all_?reduce|reduce_?scatter|all_?to_?all", re.IGNORECASE)
# These modules keep each rank's loss to itself: they exchange only parts of one batch, or finished gradients.
_WRAPPERS = re.compile(r"torch\.(distributed\.(fsdp|tensor|_composable)|nn\.parallel)")
_HELPER_DEPTH = 2
_OPAQUE = re.compile(r"Checkpoint|Compiled")


def has_exchange(loss: Tensor) -> bool:
    """Whether the loss's graph has a collective. All ranks get the same answer, or it would hang anyway."""
    return bool(_exchanges(list(nodes_of(loss))))


def _exchanges(nodes: list[Any]) -> set[Any]:
    classes = set(filter(_is_exchange, set(map(type, nodes))))
    # Reentrant checkpointing hides a part of the graph, but keeps the function that makes it.
    return {
        node
        for node in nodes
        if type(node) in classes or _names_a_collective(getattr(node, "run_function", None), _HELPER_DEPTH)
    }


def _is_exchange(node_class: type) -> bool:
    function = torch_internals.function_of(node_class)
    if function is not None and _WRAPPERS.match(function.__module__):
        return False
    if _COLLECTIVE.search(node_class.__name__):
        return True
    return function is not None and (
        function.__module__.startswith("torch.distributed")
        or any(_names_a_collective(method, _HELPER_DEPTH) for method in (function.forward, function.backward))
    )


def _names_a_collective(function: Any, depth: int) -> bool:
    function = function.func if isinstance(function, partial) else function
    function = function.__func__ if isinstance(function, MethodType) else function
    function = type(function).forward if isinstance(function, nn.Module) else function
    if not isinstance(function, FunctionType):
        return False
    names = function.__code__.co_names
    if any(map(_COLLECTIVE.search, names)):
        return True
    helpers = [getattr(function, "__wrapped__", None), *map(function.__globals__.get, names)]
    helpers += [vars(module).get(name) for module in helpers if isinstance(module, ModuleType) for name in names]
    return depth > 0 and any(_names_a_collective(helper, depth - 1) for helper in helpers)


@contextmanager
def adding_nothing(
    loss: Tensor | None, leaves: Sequence[Tensor], is_known: bool = False
) -> Iterator[Callable[[Sequence[Tensor]], None]]:
    """Makes a backward pass of weight 0 add nothing from this rank. A factor of 0 alone would leave NaN as it is.

    Gradients before the first exchange between ranks are this rank's own, and become 0. After it come the other
    ranks' gradients, which count. `is_known` says that there is an exchange, whether or not the graph shows it.
    The block gets a function to call with any leaves that appear later.
    """
    nodes = [] if loss is None else list(nodes_of(loss))
    exchanges = _exchanges(nodes)
    is_opaque = loss is None or any(_OPAQUE.search(kind.__name__) for kind in set(map(type, nodes)))
    may_hide_one = not exchanges and (is_opaque or is_known)
    exchanged = False

    def note_exchange(_: object) -> None:
        nonlocal exchanged
        exchanged = True

    def blank_node(grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        return None if exchanged else tuple(None if each is None else torch.zeros_like(each) for each in grads)

    def blank_leaf(grad: Tensor) -> Tensor:
        if may_hide_one:  # This rank's part was multiplied by 0, so it is 0 or NaN.
            grad = grad.clone()
            values_of(torch_internals.local(grad)).nan_to_num_(0.0, math.inf, -math.inf)
            return grad
        return grad if exchanged else torch.zeros_like(grad)

    with ExitStack() as stack:
        hooked: set[Tensor] = set()

        def add_leaves(more: Sequence[Tensor]) -> None:
            for leaf in more:
                if leaf.requires_grad and leaf not in hooked:
                    hooked.add(leaf)
                    stack.enter_context(leaf.register_hook(blank_leaf))

        for node in nodes if exchanges else ():
            hook = node.register_prehook(note_exchange) if node in exchanges else node.register_hook(blank_node)
            stack.enter_context(hook)
        add_leaves(leaves)
        yield add_leaves
