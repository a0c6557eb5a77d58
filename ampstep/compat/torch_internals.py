"""Every private attribute of torch that the package touches. tests/compat/test_torch_internals.py checks each one."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ampstep.compat.weak_hook import WeakHook

F = TypeVar("F", bound=Callable[..., Any])

# Multi-tensor operations.


@cache
def foreach(name: str) -> Callable[..., Any]:
    """torch's `_foreach_<name>`. Call it through `multi_tensor`, which splits up the lists that it cannot take."""
    return cast(Callable[..., Any], getattr(torch, f"_foreach_{name}"))


@cache
def fused_optimizer(name: str) -> Callable[..., None]:
    return cast(Callable[..., None], getattr(torch, f"_fused_{name}_"))


def has_fused_optimizer(name: str, device_type: str) -> bool:
    operator, key = f"aten::_fused_{name}_", device_type.upper()
    return hasattr(torch, f"_fused_{name}_") and torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


# Tensors and autograd.


def version(tensor: Tensor) -> int:
    return tensor._version


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function that tests whether other tensors have the classes, dtypes, devices, shapes and strides of these.

    It is the guard of torch.compile: four times faster than asking each tensor, and it keeps none of them alive.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return cast(Callable[..., bool], guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check)
    except (AttributeError, TypeError):  # This release of torch lacks it, or has changed it.
        known = list(map(_layout_of, tensors))
        return lambda *others: list(map(_layout_of, others)) == known


def _layout_of(tensor: object) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        return None
    return (
        type(tensor),
        tensor.dtype,
        tensor.device,
        tensor.shape,
        tensor.stride(),
        tensor.requires_grad,
        tensor.is_neg(),
    )


def memory_users(tensor: Tensor) -> tuple[int, int]:
    """Which piece of memory a dense tensor lies in, and how many tensors and arrays hold that.

    Where torch cannot count them the answer is huge, so that the step copies what it cannot prove to be its own.
    """
    storage = tensor.untyped_storage()
    if (count := getattr(torch._C, "_storage_Use_Count", None)) is None:  # Before 2.9, only builds for CUDA have it.
        return storage._cdata, sys.maxsize
    # One user is `storage` itself. Memory that cannot be resized belongs to someone else, such as numpy.
    return storage._cdata, count(storage._cdata) - 1 + (not storage.resizable() and not hasattr(storage, _OWNER))


_OWNER = "_ampstep_owner"


def bytes_at(address: int, size: int, device: torch.device, owner: object) -> Tensor:
    """A tensor on memory that `owner` holds. torch keeps a storage's attributes for as long as any tensor has it."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    setattr(storage, _OWNER, owner)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def owner_of(tensor: Tensor) -> Any:
    """The `owner` that `bytes_at` was given for the tensor's memory, or `None`."""
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return getattr(tensor.untyped_storage(), _OWNER, None) if has_memory else None


def cuda_runtime() -> Any:
    return torch.cuda.cudart()


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor keeps alive another one that it was made from."""
    return tensor._base is not None


def compiles_cuda_graphs(device: torch.device) -> bool:
    """Whether `torch.compile` runs CUDA graphs on the device, which overwrite outputs that nothing else holds."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    try:
        return trees.get_manager(device.index, create_if_none_exists=False) is not None
    except AssertionError:  # Older releases raise this outside the thread that imported the module.
        return False


def never_traced(function: F) -> F:
    """`torch.compiler.disable`, but it imports the compiler only when `function` is called."""
    return cast(F, cast(Any, torch)._disable_dynamo(function))


def is_any_autocast_enabled() -> bool:
    """Whether autocast is on for a CPU, for CUDA, or for most other types of device."""
    return torch._C._is_any_autocast_enabled()


def wraps_other_tensors(tensor: Tensor) -> bool:
    """Whether this is a subclass that has no memory of its own, as a quantised tensor is."""
    is_dispatched = type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    return type(tensor) not in (Tensor, nn.Parameter) and is_dispatched and hasattr(tensor, "__tensor_flatten__")


def copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of the same class. A subclass that wraps other tensors may share those even with `copy=True`."""
    wrapper: Any = tensor
    if not hasattr(local(tensor), "__tensor_flatten__"):
        return tensor.to(device, copy=True)
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    parts |= {name: copy_to(part, device) for name, part in parts.items() if isinstance(part, Tensor)}
    return cast(Tensor, type(wrapper).__tensor_unflatten__(parts, context, tensor.size(), tensor.stride()))


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor, to edit in place; `values()` refuses an uncoalesced one."""
    return tensor._values()


def sparse_indices(tensor: Tensor) -> Tensor:
    return tensor._indices()


def function_of(node_class: type) -> Any:
    """The `autograd.Function` behind a class of nodes, or `None` for one of torch's operators."""
    return getattr(node_class, "_forward_cls", None)


def output_dtypes(node: object) -> list[torch.dtype]:
    """The dtypes of what the forward operation behind an autograd node returned."""
    return [entry.dtype for entry in getattr(node, "_input_metadata", ())]


def saved_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of what a compiled graph has saved for its backward pass. They are all that shows of its inside."""
    is_compiled = type(node).__name__ == "CompiledFunctionBackward"
    saved = node._raw_saved_tensors if is_compiled else ()
    has_hooks = any(getattr(each, "unpack_hook", None) is not None for each in saved)
    return [each.dtype for each in node.saved_tensors if each is not None] if saved and not has_hooks else []


def compiling_backward_without_autocast() -> AbstractContextManager[Any] | None:
    """A block in which `torch.compile` expects backward passes outside autocast, which is where the step runs them.

    It would otherwise compute the gradients of a part under `autocast(enabled=False)` in 16 bits.
    """
    if torch.compiler.is_compiling():
        return None
    config: Any = sys.modules.get("torch._functorch.config")
    if getattr(config, "backward_pass_autocast", None) != "same_as_forward":
        return None
    return cast(AbstractContextManager[Any], config.patch(backward_pass_autocast="off"))


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# Optimizers.


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether code other than this package has hooks on `optimizer.step()`."""
    module = sys.modules[Optimizer.__module__]
    own = vars(optimizer)
    hooks = *own.get("_optimizer_step_pre_hooks", {}).values(), *own.get("_optimizer_step_post_hooks", {}).values()
    has_others = any(type(hook) is not WeakHook for hook in hooks)
    return bool(has_others or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def takes_hooks(optimizer: Optimizer) -> bool:
    """Whether hooks can be registered. A wrapper that never calls `Optimizer.__init__` has nowhere to keep them."""
    kinds = "step_pre", "load_state_dict_pre", "load_state_dict_post"
    return all(f"_optimizer_{kind}_hooks" in vars(optimizer) for kind in kinds)


def with_state_dict_hooks(optimizer: Optimizer, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    for before in optimizer._optimizer_state_dict_pre_hooks.values():
        before(optimizer)
    saved = state_dict()
    for after in optimizer._optimizer_state_dict_post_hooks.values():
        saved = after(optimizer, saved) or saved
    return saved


def with_load_state_dict_hooks(optimizer: Optimizer, load: Callable[[Any], None], saved: dict[str, Any]) -> None:
    saved = dict(saved)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        saved = before(optimizer, saved) or saved
    load(saved)
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)


_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def move_step_hooks(source: Optimizer, target: Optimizer) -> None:
    """The two then have the same hooks on `step()`, also those that are registered or removed later."""
    for name in _STEP_HOOKS if takes_hooks(target) else ():
        vars(source)[name].update(vars(target)[name])
        vars(target)[name] = vars(source)[name]


def leave_step_hooks(target: Optimizer) -> None:
    """Ends `move_step_hooks`. The source keeps all the hooks."""
    vars(target).update({name: OrderedDict() for name in _STEP_HOOKS if takes_hooks(target)})


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    """Whether `torch.distributed.optim._apply_optimizer_in_backward` was applied to the parameter."""
    return hasattr(parameter, "_in_backward_optimizers")


def step_is_replaced(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler's call tracker was assigned to `optimizer.step`."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    return not (hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step)


@lru_cache(64)
def is_foreign(step: Any, package: str) -> bool:
    """Whether a class's `step`, or a function that it wraps, comes from neither torch nor the class's own package."""
    home = getattr(step, "__globals__", {}).get("__name__", "").partition(".")[0]
    return home not in ("torch", package) or (hasattr(step, "__wrapped__") and is_foreign(step.__wrapped__, package))


def step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning about the order of calls when a kernel stood in for `optimizer.step()`."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, loaded("torch.distributed.optim", "ZeroRedundancyOptimizer"))


def overlaps_with_ddp(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


def scaler_fingerprint(scaler: Any) -> tuple[object, ...]:
    """A value that changes whenever a GradScaler's state does. Getting it never waits for a device."""
    settings = (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval())
    if scaler._scale is None:
        return (*settings, scaler._init_scale, scaler._init_growth_tracker)
    return (*settings, id(scaler._scale), scaler._scale._version, scaler._growth_tracker._version)


# Module wrappers and DTensor. A class whose module was never imported has no instances, so none is imported here.


def loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def without_wrappers(name: str) -> str:
    """A parameter's name without the parts that torch.compile, activation checkpointing and Fabric add."""
    wrappers = "_orig_mod", "_checkpoint_wrapped_module", "_forward_module"
    return ".".join(part for part in name.split(".") if part not in wrappers)


def persistent_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the buffers of `model.state_dict()` live. Calling that would be a collective under some wrappers."""
    return [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def buffers_of(module: nn.Module) -> Any:
    """A live mapping of a module's own buffers, which is many times faster to ask than the module."""
    return module._buffers if isinstance(module._buffers, dict) else dict(module.named_buffers(recurse=False))


REPLICATE = "_replicate_for_data_parallel"
"""The method with which `nn.DataParallel` copies a module."""


def copies_to_replicas(node: object) -> bool:
    """Whether this is the autograd node with which `nn.DataParallel` gives each replica the parameters."""
    return function_of(type(node)) is loaded("torch.nn.parallel._functions", "Broadcast")


def member_views(module: nn.Module) -> list[Any]:
    """Live views of a module's own children and parameters."""
    return [members.values() for members in (module._modules, module._parameters) if isinstance(members, dict)]


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, loaded("torch.distributed.tensor", "DTensor"))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor as it is."""
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


def stored_bytes(tensor: Tensor) -> int:
    """The bytes of this rank's values. A subclass that wraps others, as a quantised tensor does, has theirs."""
    shard: Any = local(tensor)
    if hasattr(shard, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(shard, name)) for name in shard.__tensor_flatten__()[0])
    return int((shard._values() if shard.is_sparse else shard).numel() * shard.element_size())


def spread_like(shard: Tensor, like: Any) -> Tensor:
    """A DTensor on the memory of `shard`. `from_local` would copy a shard that FSDP keeps on the CPU to the GPU."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(like.device_mesh, like.placements, TensorMeta(like.shape, like.stride(), shard.dtype))
    return DTensor(shard.detach(), spec, requires_grad=False)


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a DTensor, which is a collective; any other tensor as it is."""
    return cast(Tensor, cast(Any, tensor).full_tensor()) if is_dtensor(tensor) else tensor


def set_data(parameter: Tensor, value: Tensor) -> None:
    """`parameter.data = value`, which by itself leaves a DTensor on its old shard."""
    parameter.data = value
    if is_dtensor(value):
        target, source = cast(Any, parameter), cast(Any, value)
        target._local_tensor, target._spec = source._local_tensor, source._spec


def get_data(parameter: Tensor) -> Tensor:
    """What `set_data` takes to put `parameter` back as it is now."""
    data = parameter.detach()
    if is_dtensor(parameter):
        cast(Any, data)._local_tensor = local(parameter)
    return data


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Writing to it calls no hook."""
    return module._parameters
