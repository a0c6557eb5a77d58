"""What an optimizer's state will be, before it exists.

A throw-away optimizer of the same class takes one step on a tiny parameter. `torch.distributed.checkpoint` needs that,
since it loads only into tensors that `state_dict()` offers.
"""

import inspect
import warnings
from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep.compat import torch_internals
from ampstep.weights.parameters import Group, Slot

_EXECUTION_OPTIONS = ("fused", "foreach", "capturable")


class StateProbe:
    """Finds out what state an optimizer will make. It tries each kind of optimizer, group and parameter once."""

    def __init__(self) -> None:
        self._known: dict[object, dict[str, torch.dtype]] = {}

    def placeholders(
        self, optimizer: Optimizer, group: Group, slot: Slot, compact: Mapping[str, torch.dtype]
    ) -> dict[str, Tensor]:
        """Zeros on the CPU for the state that has the parameter's shape. `compact` overrides their dtypes."""
        dtypes = self.dtypes(optimizer, group, slot, slot.exact_dtype)
        return {name: _zeros(slot, compact.get(name, dtype)) for name, dtype in dtypes.items()}

    def dtypes(self, optimizer: Optimizer, group: Group, slot: Slot, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The dtype of each entry of the state that has the parameter's shape, if the parameter were of `dtype`."""
        # The tiny shape keeps unequal sizes unequal, or a preconditioner of rows × rows would seem to have that shape.
        sizes = sorted({0, 1, *slot.parameter.shape})
        shape = tuple(map(sizes.index, slot.parameter.shape))
        key = id(optimizer), id(group), shape, dtype
        if key not in self._known:
            self._known[key] = _state_dtypes(optimizer, group, shape, dtype)
        return self._known[key]


def _zeros(slot: Slot, dtype: torch.dtype) -> Tensor:
    """In torch 2.6, `zeros_like` with a dtype would change the dtype that a DTensor parameter takes itself to have."""
    torch_internals.local(zeros := slot.empty(dtype, "cpu")).zero_()
    return zeros


def _state_dtypes(
    optimizer: Optimizer, group: Group, shape: tuple[int, ...], dtype: torch.dtype
) -> dict[str, torch.dtype]:
    """The dtypes of the state that a trial step makes in `shape`.

    The result is empty if the optimizer's class cannot be tried out. Loading then says that state is missing.
    """
    state = trial_state(optimizer, group, shape, dtype) or {}
    stand_in = torch.ones(shape, device="cpu")
    return {name: value.dtype for name, value in state.items() if has_shape_of(value, stand_in, name)}


def trial_devices(optimizer: Optimizer) -> list[torch.device]:
    """A trial is cheapest on the CPU. An optimizer that has kernels of its own may need the parameters' device."""
    own = (torch_internals.local(each).device for group in optimizer.param_groups for each in group["params"][:1])
    return list(dict.fromkeys([torch.device("cpu"), *(each for each in own if each.type != "meta")]))


def trial_state(
    optimizer: Optimizer, group: Group, shape: tuple[int, ...], dtype: torch.dtype
) -> dict[str, Tensor] | None:
    """The tensors that a first step keeps for a parameter of `shape`, or `None` if the class cannot be tried out."""
    accepted = inspect.signature(type(optimizer).__init__).parameters
    options = {
        name: value.item() if isinstance(value, Tensor) else value
        for name, value in group.items()
        if name != "params" and name != "param_names" and name not in _EXECUTION_OPTIONS
    }
    for device, is_sparse in product(trial_devices(optimizer), (False, True)):
        stand_in = torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
                arguments = {name: value for name, value in arguments.items() if name not in _EXECUTION_OPTIONS}
                trial = type(optimizer)([stand_in], **arguments)
                trial.param_groups[0].update(options)
                if callable(train := getattr(trial, "train", None)):  # Schedule-free optimizers start in eval mode.
                    train()
                stand_in.grad = torch.ones_like(stand_in).to_sparse() if is_sparse else torch.ones_like(stand_in)
                torch_internals.step_without_hooks(trial)
        except Exception:
            continue
        return {name: value for name, value in trial.state.get(stand_in, {}).items() if isinstance(value, Tensor)}
    return None


def has_shape_of(value: object, parameter: Tensor, name: object) -> bool:
    """Whether an entry of the optimizer's state has the parameter's shape, so that a checkpoint may reshard it.

    For a scalar parameter the answer is no, since its state cannot be told from a counter.
    """
    dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dense and isinstance(name, str) and parameter.ndim > 0 and value.shape == parameter.shape  # type: ignore[attr-defined]
