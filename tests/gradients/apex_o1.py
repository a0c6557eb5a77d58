"""What apex's O1 does to torch, for the double. apex casts only CUDA tensors; this casts those of any device."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor, nn

IN_FP16 = ["matmul", "mm", "mv", "addmm", "bmm"]
IN_FP32 = ["sum", "pow", "norm", "prod", "exp", "log", "cumsum", "reciprocal", "rsqrt", "std", "var", "cpu", "__pow__"]
# These widen fp16 beside fp32, and raise for any other mixture.
OF_ONE_DTYPE = ["add", "div", "mul", "dot", "addcdiv", "addcmul", "equal", "eq", "ne", "ge", "gt", "le", "lt"]
OF_ONE_DTYPE += [f"__{name}__" for name in ("add", "sub", "mul", "truediv", "eq", "ne", "ge", "gt", "le", "lt")]
OF_ONE_DTYPE += [f"__{side}{name}__" for side in "ir" for name in ("add", "sub", "mul", "truediv")]


class Handle:
    """apex's `_amp_state.handle`, under its names."""

    def __init__(self):
        self._is_active, self._cache = True, {}

    def _clear_cache(self):
        self._cache.clear()

    @contextmanager
    def disable_casts(self):
        """As apex's, it does not nest, and an error leaves the casts off."""
        self._is_active = False
        yield
        self._is_active = True

    def patch_torch(self, stack):
        kinds = [(IN_FP16, self._to_fp16), (IN_FP32, _to_fp32), (OF_ONE_DTYPE, _to_one_dtype)]
        places = [(owner, name, cast) for names, cast in kinds for name in names for owner in (torch, Tensor)]
        for owner, name, cast in [*places, (nn.functional, "linear", self._to_fp16)]:
            if hasattr(owner, name) and (owner, name) != (torch, "cpu") and (owner is Tensor or name[0] != "_"):
                stack.enter_context(mock.patch.object(owner, name, self._casting(getattr(owner, name), cast)))

    def _casting(self, function, cast):
        return lambda *args, **kwargs: function(*(cast(args) if self._is_active else args), **kwargs)

    def _to_fp16(self, args):
        return [self._cached(x) if isinstance(x, nn.Parameter) else x.half() if _is_float(x) else x for x in args]

    def _cached(self, weight):
        known = self._cache.get(id(weight))
        if known is not None and known.requires_grad and weight.requires_grad:
            raise IndexError("tuple index out of range")  # apex looks into the copy's graph, which torch has changed.
        if known is None or (torch.is_grad_enabled() and known.requires_grad != weight.requires_grad):
            known = self._cache[id(weight)] = weight.half()
        return known


def _is_float(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def _to_fp32(args):
    return [each.float() if _is_float(each) else each for each in args]


def _to_one_dtype(args):
    dtypes = {each.dtype for each in args if _is_float(each)}
    if len(dtypes) > 1 and dtypes != {torch.float16, torch.float32}:
        raise NotImplementedError(f"O1 cannot promote {dtypes}")
    return _to_fp32(args) if len(dtypes) > 1 else args
