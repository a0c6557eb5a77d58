"""A tensor for `torch.distributed.checkpoint` to load into, whatever dtype was saved.

That package loads a piece with `tensor.narrow(...).detach().copy_(piece)`, which converts it to the tensor's dtype.
Only fp32 holds the values of every storage, and fp32 tensors would take more memory than a compact run trains in.
"""

from typing import Any

import torch
from torch import Tensor

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import is_dtensor, local, spread_like


class Template(Tensor):
    """A dense tensor that takes on the dtype of what is copied into it. It is copied and pickled as a plain tensor."""

    # Every operation but the methods below returns a plain tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    whole: "Template | None" = None
    """The template that this one was narrowed from."""

    def narrow(self, *args: Any, **kwargs: Any) -> Tensor:
        part = Tensor._make_subclass(Template, super().narrow(*args, **kwargs))
        part.whole = self if self.whole is None else self.whole
        return part

    def detach(self) -> Tensor:
        return self

    @outside_inference_mode
    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        whole = self if self.whole is None else self.whole
        if whole.dtype is not other.dtype:
            whole.data = whole.to(other.dtype)
        self.data = whole.as_strided(self.shape, self.stride(), self.storage_offset())
        return super().copy_(other, non_blocking)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        # Without this method, a DTensor would give the loader a plain view of its shard.
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def as_template(tensor: Tensor) -> Tensor:
    """A template on the memory of `tensor`, which must be a fresh copy. A DTensor stays one, around a template.

    An fp32 tensor is returned as it is, since it holds the values of every storage.
    """
    if tensor.dtype is torch.float32 or type(local(tensor)) is not Tensor:
        return tensor
    return _like(tensor, Tensor._make_subclass(Template, local(tensor)))


def as_plain(tensor: Tensor) -> Tensor:
    """A plain tensor on the memory of a template. A DTensor also learns of the dtype that its shard has taken on."""
    shard = local(tensor)
    return _like(tensor, Tensor.detach(shard)) if isinstance(shard, Template) or shard.dtype != tensor.dtype else tensor


def _like(tensor: Tensor, shard: Tensor) -> Tensor:
    return spread_like(shard, tensor) if is_dtensor(tensor) else shard
