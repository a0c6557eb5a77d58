"""Every private attribute of torch that the package touches. tests/core/test_torch_internals.py checks each one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# Multi-tensor operations.


@cache
def foreach(name: str) -> Callable[..., Any]:
    """Use `multi_tensor`, which knows what lists they can take."""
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
    """A test of whether as many other tensors have the same classes, dtypes, devices, shapes and strides.

    It is the guard of torch.compile: four times faster than asking each tensor, and it keeps none of them alive.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return cast(Callable[..., bool], guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check)


def memory_users(tensor: Tensor) -> tuple[int, int]:
    """Which piece of memory a dense tensor lies in, and how many tensors and arrays hold that."""
    storage = tensor.untyped_storage()
    # One is `storage` itself. Memory that cannot be resized is on loan, as from numpy.
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1 + (not storage.resizable())


def is_view(tensor: Tensor) -> bool:
    """Whether it keeps alive the tensor that it was made from."""
    return tensor._base is not None


def compiles_cuda_graphs(device: torch.device) -> bool:
    """After `torch.compile(mode="reduce-overhead")`, whose outputs are overwritten although nothing else holds them."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    try:
        return trees.get_manager(device.index, create_if_none_exists=False) is not None
    except AssertionError:  # Older releases, in another thread than the one that imported the module.
        return False


def is_any_autocast_enabled() -> bool:
    """On a CPU, CUDA, and most other types of device."""
    return torch._C._is_any_autocast_enabled()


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


def function_of(node_class: type) -> Any:
    """The `autograd.Function` behind a class of nodes, or `None` for one of torch's operators."""
    return getattr(node_class, "_forward_cls", None)


def output_dtypes(node: object) -> list[torch.dtype]:
    """The dtypes of what the forward operation behind an autograd node returned."""
    return [entry.dtype for entry in getattr(node, "_input_metadata", ())]


# Optimizers.


def has_step_hooks(optimizer: Optimizer) -> bool:
    module = sys.modules[Optimizer.__module__]
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", None)
        or getattr(optimizer, "_optimizer_step_post_hooks", None)
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never calls `Optimizer.__init__` has nowhere to keep them."""
    kinds = "step_pre", "load_state_dict_pre", "load_state_dict_post"
    return all(f"_optimizer_{kind}_hooks" in vars(optimizer) for kind in kinds)


def has_optimizer_in_backward(parameter: Tensor) -> bool:
    """After `torch.distributed.optim._apply_optimizer_in_backward`."""
    return hasattr(parameter, "_in_backward_optimizers")


def step_is_replaced(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler's call tracker was assigned to `optimizer.step`."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    return not (hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step)


def step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def mark_stepped(optimizer: Optimizer) -> None:
    """Keeps schedulers from warning about the order of calls when a kernel stood in for `optimizer.step()`."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, _loaded("torch.distributed.optim", "ZeroRedundancyOptimizer"))


def overlaps_with_ddp(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


def scaler_fingerprint(scaler: Any) -> tuple[object, ...]:
    """Changes whenever a GradScaler's state does, and never waits for a device."""
    settings = (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval())
    if scaler._scale is None:
        return (*settings, scaler._init_scale, scaler._init_growth_tracker)
    return (*settings, id(scaler._scale), scaler._scale._version, scaler._growth_tracker._version)


# Module wrappers and DTensor. A class whose module was never imported has no instances, so none is imported here.


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def without_wrappers(name: str) -> str:
    """A parameter's name without the parts that torch.compile and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def persistent_buffers(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the buffers of `model.state_dict()` live. Calling that would be a collective under some wrappers."""
    return [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


REPLICATE = "_replicate_for_data_parallel"
"""The method with which `nn.DataParallel` copies a module."""


def member_views(module: nn.Module) -> list[Any]:
    """Live views of a module's own children and parameters."""
    return [members.values() for members in (module._modules, module._parameters) if isinstance(members, dict)]


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, _loaded("torch.distributed.tensor", "DTensor"))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor as it is."""
    return cast(Tensor, getattr(tensor, "_local_tensor", tensor))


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


# DistributedDataParallel.


def ddp_comm_hook_name(ddp: DistributedDataParallel) -> str | None:
    """Covers Python and built-in hooks, and the options that DDP implements with one."""
    return cast(str | None, ddp._get_ddp_logging_data().get("comm_hook"))


def ddp_special_mode(ddp: DistributedDataParallel) -> str | None:
    modes = {
        "Join": ddp._join_config.enable,
        "mixed_precision": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        'optimize_ddp="python_reducer"': ddp._use_python_reducer,
    }
    return next((name for name, active in modes.items() if active), None)


def ddp_broadcast_buffers(ddp: DistributedDataParallel) -> None:
    wanted = ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
    if wanted and ddp.modules_buffers:
        ddp._sync_buffers()


def ddp_forget_forward(ddp: DistributedDataParallel) -> None:
    """A forward pass with no backward pass leaves DDP waiting, and it would reduce in whichever comes next."""
    ddp.reducer._reset_state()


def ddp_restart_static_graph(ddp: Any) -> None:
    """A new reducer. The old one has counted many backward passes as its first, and would wait for as many again."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    parameters, sparse = build()
    ddp._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), True)
    ddp.static_graph = False
    ddp._set_static_graph()


def collectives_so_far(group: Any) -> int:
    """Always 0 on a backend that does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def is_composable_ddp(module: nn.Module) -> bool:
    return isinstance(module, _loaded("torch.distributed._composable.replicate", "DDP"))


# FSDP.


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, _loaded("torch.distributed.fsdp", "FullyShardedDataParallel"))


def is_fsdp2(module: nn.Module) -> bool:
    return isinstance(module, _loaded("torch.distributed.fsdp", "FSDPModule"))


def _fsdp_groups(modules: Sequence[Any]) -> Iterator[Any]:
    for module in modules:
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group for group in groups if group is not None)


def fsdp_compute_dtypes(modules: Sequence[nn.Module]) -> set[torch.dtype | None]:
    return {parameter.mp_policy.param_dtype for group in _fsdp_groups(modules) for parameter in group.fsdp_params}


def fsdp_data_ranks(modules: Sequence[nn.Module]) -> set[int]:
    """How many ranks each group of parameters is averaged over."""
    return {group.mesh_info.mesh.size() for group in _fsdp_groups(modules)}


def fsdp_parameters(modules: Sequence[nn.Module]) -> set[Tensor]:
    return {parameter.sharded_param for group in _fsdp_groups(modules) for parameter in group.fsdp_params}


def fsdp_special_mode(modules: Sequence[Any]) -> str | None:
    if not all(module._get_fsdp_state()._state_ctx.is_last_backward for module in modules):
        return "set_is_last_backward(False)"
    for group in _fsdp_groups(modules):
        if not group.reduce_grads:
            return "set_requires_gradient_sync(False)"
        if not group.all_reduce_grads:
            return "set_requires_all_reduce(False)"
        if getattr(group, "gradient_divide_factor", None) or getattr(group, "reduce_scatter_reduce_op", None):
            return "set_gradient_divide_factor"
    return None


def fsdp_unsharded_parameters(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The leaves that autograd reaches; FSDP reduces their gradients into those of the sharded parameters."""
    return [
        parameter._unsharded_param
        for group in _fsdp_groups(modules)
        for parameter in group.fsdp_params
        if hasattr(parameter, "_unsharded_param")
    ]


def fsdp_forget_pass(modules: Sequence[Any]) -> None:
    """Drops what a forward or backward pass that raised has left inside FSDP."""
    states = [module._get_fsdp_state() for module in modules]
    if not any(s._state_ctx.iter_forward_root or s._state_ctx.post_backward_final_callback_queued for s in states):
        return
    for module, state in zip(modules, states, strict=True):
        if not hasattr(module, "reset_iter_state"):
            # Older releases have no method for it, and would never again finish a backward pass.
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
            for each in (state, *_fsdp_groups([module])):
                each._training_state = type(state._training_state).IDLE
            module.reshard()
        elif state._is_root:
            module.reset_iter_state()
    for parameter in fsdp_unsharded_parameters(modules):
        parameter.grad = None
