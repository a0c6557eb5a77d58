"""Every private attribute of DDP and FSDP that the package touches. tests/distributed checks each one."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampstep.compat.torch_internals import loaded

# DistributedDataParallel.


def ddp_comm_hook_name(ddp: DistributedDataParallel) -> str | None:
    """The name of DDP's communication hook, be it in Python, built in, or set by one of DDP's options."""
    return cast(str | None, ddp._get_ddp_logging_data().get("comm_hook"))


def ddp_special_mode(ddp: DistributedDataParallel) -> str | None:
    modes = {
        "Join": ddp._join_config.enable,
        "mixed_precision": ddp.mixed_precision is not None,
        "delay_all_reduce_named_params": ddp._delay_all_reduce_params,
        'optimize_ddp="python_reducer"': ddp._use_python_reducer,
    }
    return next((name for name, active in modes.items() if active), None)


def ddp_broadcasts_buffers(ddp: DistributedDataParallel) -> bool:
    wanted = ddp.forward_sync_buffers if hasattr(ddp, "forward_sync_buffers") else ddp.broadcast_buffers
    return bool(wanted and ddp.modules_buffers)


@torch.no_grad()
def ddp_broadcast_buffers(ddp: DistributedDataParallel, is_chosen: Callable[[nn.Module], bool]) -> None:
    """Sends rank 0's buffers of the chosen modules."""
    buffers = {
        each: None
        for prefix, module in ddp.module.named_modules()
        if module._buffers and is_chosen(module)
        for name, each in module.named_buffers(prefix, recurse=False)
        if name not in ddp.parameters_to_ignore
    }
    if buffers:
        ddp._distributed_broadcast_coalesced(list(buffers), ddp.broadcast_bucket_size, 0)


def ddp_forget_forward(ddp: DistributedDataParallel) -> None:
    """Resets DDP after a forward pass with no backward pass. It would otherwise reduce in the next backward pass."""
    ddp.reducer._reset_state()


def ddp_free_buckets(ddp: Any) -> None:
    """Gives DDP a reducer that has nothing to reduce. Its own holds a copy of all gradients from the start."""
    vars(ddp).pop("_pre_forward", None)
    ddp._remove_autograd_hooks()
    nothing = nn.Parameter(torch.zeros(1, device=next(ddp.module.parameters()).device))
    ddp._ddp_init_helper([nothing], [False], {}, False)


class DdpRestart:
    """Gives DDP a working reducer again as its next forward pass begins. Most often the run is over before that."""

    def __init__(self, ddp: Any) -> None:
        self._ddp, vars(ddp)["_pre_forward"] = weakref.ref(ddp), self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ddp: Any = self._ddp()
        del ddp._pre_forward
        build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
        (parameters, sparse), is_static, hooks = build(), ddp.static_graph, list(ddp._comm_hooks)
        ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), is_static)
        if is_static:
            ddp.static_graph = False
            ddp._set_static_graph()
        ddp._comm_hooks.clear()
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)
        return ddp._pre_forward(*args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return DdpRestart, (self._ddp(),)


def ddp_after_join(ddp: Any, function: Callable[[Any, int], None]) -> None:
    """Calls `function(group, source)` whenever `Join` has ended, and has sent rank `source`'s weights to the others."""
    vars(ddp).setdefault("_sync_final_model", _SyncFinalModel(ddp)).functions.append(function)


class _SyncFinalModel:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self.functions: list[Callable[[Any, int], None]] = []

    def __call__(self, is_last_joiner: bool) -> None:
        ddp: Any = self._ddp()
        type(ddp)._sync_final_model(ddp, is_last_joiner)
        for function in self.functions:
            function(ddp.process_group, ddp._authoritative_rank)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _SyncFinalModel, (self._ddp(),)


def collectives_so_far(group: Any) -> int:
    """How many collectives the group has run. It is always 0 on a backend that does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    """The time after which a collective on `device` fails, or `None` if the backend does not tell."""
    options = getattr(group._get_backend(device), "options", None)
    return cast(timedelta | None, getattr(options, "_timeout", None))


def store_of(group: Any) -> Any:
    """The key-value store through which the group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def is_composable_ddp(module: nn.Module) -> bool:
    return isinstance(module, loaded("torch.distributed._composable.replicate", "DDP"))


# FSDP.


def is_fsdp1(module: nn.Module) -> bool:
    return isinstance(module, loaded("torch.distributed.fsdp", "FullyShardedDataParallel"))


def is_fsdp1_shard(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


SPLITTING_OPTIMIZERS = [
    (("torch.distributed.optim", "ZeroRedundancyOptimizer"), "optim", "ZeroRedundancyOptimizer"),
    (("deepspeed.runtime.base_optimizer", "ZeROOptimizer"), "optimizer", "DeepSpeed's ZeRO"),
]
"""The classes that give an inner optimizer only this rank's part: each with the attribute that has it, and a name."""


def is_fsdp2(module: nn.Module) -> bool:
    return isinstance(module, loaded("torch.distributed.fsdp", "FSDPModule"))


def _fsdp_states(modules: Sequence[Any]) -> list[Any]:
    """The modules' FSDP states, each once. The modules of `fully_shard([a, b])` share a state and its parameters."""
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))


def _fsdp_groups(modules: Sequence[Any]) -> Iterator[Any]:
    for state in _fsdp_states(modules):
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group for group in groups if group is not None)


def fsdp_compute_dtypes(modules: Sequence[nn.Module]) -> set[torch.dtype | None]:
    return {parameter.mp_policy.param_dtype for group in _fsdp_groups(modules) for parameter in group.fsdp_params}


def fsdp_reduce_dtypes(modules: Sequence[nn.Module]) -> list[torch.dtype | None]:
    """For each group, the dtype in which its gradients are sent. `None` stands for the parameters' own."""
    policies = (each.mp_policy for group in _fsdp_groups(modules) for each in group.fsdp_params[:1])
    return [policy.reduce_dtype or policy.param_dtype for policy in policies]


def fsdp_data_ranks(modules: Sequence[nn.Module]) -> set[int]:
    """How many ranks' batches each group is averaged over. Experts get those of more ranks than their mesh has."""
    groups = _fsdp_groups(modules)
    return {int(getattr(each, "gradient_divide_factor", None) or each.mesh_info.mesh.size()) for each in groups}


def fsdp_parameters_by_group(modules: Sequence[nn.Module]) -> list[list[Tensor]]:
    """The sharded parameters of each call of `fully_shard`. FSDP gathers and reduces such a group as one tensor."""
    return [list(map(_sharded_parameter, group.fsdp_params)) for group in _fsdp_groups(modules)]


def _sharded_parameter(member: Any) -> Tensor:
    """A load with `assign=True` replaces the parameters, which FSDP notices only at its first forward pass."""
    is_shown = member.sharded_state.name == "SHARDED"
    return cast(
        Tensor,
        getattr(member._module_info.module, member._module_info.param_name) if is_shown else member.sharded_param,
    )


def fsdp_parameters(modules: Sequence[nn.Module]) -> set[Tensor]:
    return {parameter for group in fsdp_parameters_by_group(modules) for parameter in group}


def fsdp_divides_by_another_factor(modules: Sequence[Any]) -> bool:
    """Whether some group's sum over the ranks is divided by another number than that of the data-parallel ranks."""
    groups = list(_fsdp_groups(modules))
    if not any(getattr(each, "gradient_divide_factor", None) for each in groups):
        return any(getattr(each, "reduce_scatter_reduce_op", None) for each in groups)
    ranks = max(each.mesh_info.mesh.size() for each in groups)
    return any(each.gradient_divide_factor not in (None, ranks) for each in groups)


def fsdp_is_finalized_by_hand(modules: Sequence[Any]) -> bool:
    return any(getattr(state._state_ctx, "manual_backward_finalization", False) for state in _fsdp_states(modules[:1]))


def fsdp_defers(modules: Sequence[Any]) -> bool:
    """Whether `set_requires_gradient_sync(False)` is in force on any of the modules."""
    return not all(group.reduce_grads for group in _fsdp_groups(modules))


@contextmanager
def fsdp_finishing(modules: Sequence[Any], may_defer: bool) -> Iterator[None]:
    """Makes each group either defer all of its reduction or none, so that a backward pass leaves nothing half done."""
    contexts = {id(state._state_ctx): state._state_ctx for state in _fsdp_states(modules)}.values()
    wanted = [(context, "is_last_backward") for context in contexts]
    for group in _fsdp_groups(modules):
        if group.reduce_grads or not may_defer:
            wanted += (group, "reduce_grads"), (group, "all_reduce_grads")
    changed = [(owner, name) for owner, name in wanted if not getattr(owner, name)]
    try:
        for owner, name in changed:
            setattr(owner, name, True)
        yield
    finally:
        for owner, name in changed:
            setattr(owner, name, False)


def fsdp_members(modules: Sequence[nn.Module]) -> dict[Any, bool]:
    """FSDP's record of each parameter that has been gathered, and whether the next backward pass reduces it."""
    groups = _fsdp_groups(modules)
    return {each: g.reduce_grads for g in groups for each in g.fsdp_params if hasattr(each, "_unsharded_param")}


def fsdp_sums_on_leaf(member: Any) -> bool:
    """Whether an unreduced gradient waits on `.grad`. Older releases of torch keep it in the record, in any dtype."""
    return isinstance(getattr(type(member), "unsharded_accumulated_grad", None), property)


def fsdp_reduce_now(modules: Sequence[Any]) -> None:
    """Reduces the gradients that FSDP holds, as it does at the end of a backward pass."""
    _fsdp_end_pass(modules)
    # Older releases of torch skip the groups that have been resharded.
    groups = _fsdp_groups(modules)
    if left := [g for g in groups if any(each.unsharded_accumulated_grad is not None for each in g.fsdp_params)]:
        for group in left:
            group.post_backward()
        _fsdp_end_pass(modules)


def _fsdp_end_pass(modules: Sequence[Any]) -> None:
    for state in _fsdp_states(modules):
        if state._is_root:
            if getattr(state._state_ctx, "manual_backward_finalization_active", False) is None:
                state._state_ctx.manual_backward_finalization_active = False  # A forward pass would have set it.
            state._root_post_backward_final_callback()


def fsdp_unsharded_parameters(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The leaves that autograd reaches; FSDP reduces their gradients into those of the sharded parameters."""
    return [each._unsharded_param for each in fsdp_members(modules)]


def fsdp_reshard(modules: Sequence[Any]) -> None:
    """Calls `reshard()`, also on a group of which only some modules have run, which FSDP would keep gathered."""
    for group in _fsdp_groups(modules):
        phase = group._training_state
        group._training_state = type(phase).IDLE
        try:
            group.reshard()
        finally:
            group._training_state = phase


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
