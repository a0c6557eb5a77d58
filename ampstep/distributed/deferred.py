"""FSDP2 under `set_requires_gradient_sync(False)`: whole gradients that wait on each rank for one reduction."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ampstep.compat import distributed_internals
from ampstep.compat.torch_internals import local
from ampstep.tensors import multi_tensor
from ampstep.tensors.precision import HALF_DTYPES, at_least_fp32


class DeferredSums:
    """Keeps unreduced gradients in fp32 between micro-batches, and lends them to FSDP for each backward pass.

    Left with FSDP they would be summed in 16 bits, and any other backward pass would add to them or reduce them.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._sums: dict[Any, Tensor] = {}
        """The sums, keyed by FSDP's record of the parameter."""
        self._reference = 0.0

    def __bool__(self) -> bool:
        return bool(self._sums)

    def parameters(self) -> set[Tensor]:
        """The sharded parameters that have a sum."""
        return {member.sharded_param for member in self._sums}

    @contextmanager
    def lent(self, reference: float, *, may_defer: bool, counts: bool = True) -> Iterator[None]:
        """Gives FSDP the sums, for the backward passes inside the block to add to.

        Their micro-batch weights are relative to `reference`. `counts` says that the weight is above 0 on some rank.
        """
        defers = may_defer and distributed_internals.fsdp_defers(self._modules)
        with distributed_internals.fsdp_finishing(self._modules, may_defer), ExitStack() as stack:
            if not (defers or self._sums):
                yield
                return
            if self._sums and reference != self._reference:
                multi_tensor.mul_(list(map(local, self._sums.values())), self._reference / reference)
            self._reference, earlier = reference, set(self._sums)
            for member, is_reduced in distributed_internals.fsdp_members(self._modules).items():
                leaf = member.unsharded_param
                leaf.grad, is_hooked = None, leaf.requires_grad and leaf.dtype in HALF_DTYPES
                if not distributed_internals.fsdp_sums_on_leaf(member):
                    member.unsharded_accumulated_grad = self._sums.pop(member, None)
                    if is_hooked:  # FSDP reduces only gradients of one dtype together.
                        stack.enter_context(leaf.register_post_accumulate_grad_hook(partial(_fold, member)))
                elif not is_reduced and leaf.requires_grad:
                    stack.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._keep, member)))
                elif is_reduced and (total := self._sums.pop(member, None)) is not None:
                    leaf.grad = total.to(leaf.grad_dtype or total.dtype)
                    if is_hooked and leaf.grad.dtype in HALF_DTYPES:
                        stack.enter_context(_rounding_once(leaf, total))
            try:
                yield
            finally:
                self._take_back()
            if not counts:
                self._sums = {member: total for member, total in self._sums.items() if member in earlier}

    def _take_back(self) -> None:
        for member in distributed_internals.fsdp_members(self._modules):
            if distributed_internals.fsdp_sums_on_leaf(member):
                self._keep(member, member.unsharded_param)
                continue
            _fold(member, member.unsharded_param)
            if (total := member.unsharded_accumulated_grad) is not None:
                self._sums[member], member.unsharded_accumulated_grad = total.to(at_least_fp32(total.dtype)), None

    def _keep(self, member: Any, leaf: Tensor) -> None:
        if (grad := leaf.grad) is not None:
            leaf.grad, total = None, self._sums.get(member)
            self._sums[member] = grad.to(at_least_fp32(grad.dtype)) if total is None else total.add_(grad)

    def reduce(self, reference: float) -> None:
        """Reduces the sums onto `.grad` of the sharded parameters, with no backward pass."""
        with self.lent(reference, may_defer=False):
            distributed_internals.fsdp_reduce_now(self._modules)

    def clear(self) -> None:
        self._sums = {}


@contextmanager
def _rounding_once(leaf: Tensor, total: Tensor) -> Iterator[None]:
    """If the leaf gets another gradient, that is added to the exact sum, and not to its rounding on `.grad`."""
    waiting = [total]

    def drop_rounding(_: Tensor) -> None:
        if leaf.grad is None:  # FSDP has reduced the rounding already, as it may in a group of several modules.
            waiting.clear()
        elif waiting:
            leaf.grad = None

    def add_sum(_: Tensor) -> None:
        if waiting and leaf.grad is not None:
            leaf.grad = waiting.pop().add_(leaf.grad).to(leaf.grad.dtype)

    with leaf.register_hook(drop_rounding), leaf.register_post_accumulate_grad_hook(add_sum):
        yield


def _fold(member: Any, leaf: Tensor) -> None:
    if (grad := leaf.grad) is None:
        return
    leaf.grad = None
    if member.unsharded_accumulated_grad is None:
        member.unsharded_accumulated_grad = grad.to(at_least_fp32(grad.dtype))
    else:
        member.unsharded_accumulated_grad.add_(grad)
