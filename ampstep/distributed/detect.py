"""Finding out from the model how it is spread over ranks."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampstep.compat import distributed_internals
from ampstep.compat.data_parallel import keep_autocast_dtype
from ampstep.compat.torch_internals import is_dtensor, loaded
from ampstep.distributed.base import Common, Ranks
from ampstep.distributed.single import SingleProcess
from ampstep.errors import UnsupportedError
from ampstep.gradients.accumulator import Accumulator
from ampstep.weights.parameters import ParameterSet


def has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or distributed_internals.is_fsdp2(module)


def instances_of(kinds: Any) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)] if kinds else []


def wrappers_around(parameters: Sequence[Tensor]) -> list[nn.Module]:
    """The DDP and FSDP1 modules that have some of these parameters. Nothing leads from a parameter to its wrapper."""
    if not has_several_ranks() or any(map(is_dtensor, parameters)):
        return []
    kinds = DistributedDataParallel, loaded("torch.distributed.fsdp", "FullyShardedDataParallel")

    def search() -> list[nn.Module]:
        wanted, found = set(parameters), []
        for wrapper in instances_of(kinds):
            # A wrapper whose constructor has failed lacks these attributes.
            inside = wrapper.module.named_parameters() if hasattr(wrapper, "module") else ()
            ignored = getattr(wrapper, "parameters_to_ignore", ())
            found += [wrapper] * any(each in wanted and name not in ignored for name, each in inside)
        return found

    if not search():
        return []
    gc.collect()  # A wrapper that has been dropped does not count.
    return search()


def ranks_of_a_loop(common: Common) -> Ranks:
    """The ranks of a drop-in optimizer. It acts on this rank alone, unless its parameters show how they are spread."""
    if common.parameters.any_sharded:
        from ampstep.distributed.loop_shards import LoopShards

        with suppress(UnsupportedError):  # The meshes do not make one group, as under pipeline parallelism.
            return LoopShards(common)
    return SingleProcess(common.parameters, common.meter, lambda _: ())


class Wrappers:
    """The DDP, FSDP and `nn.DataParallel` modules within a model.

    The modules that drive them are imported only when needed: some builds of torch have no `torch.distributed`.
    """

    def __init__(self, model: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        modules = [] if model is None else list(model.modules())
        if optimizers and not any(map(_is_wrapper, modules)):
            modules += wrappers_around(
                [p for each in optimizers for group in each.param_groups for p in group["params"]]
            )
        if any(map(distributed_internals.is_fsdp1, modules)):
            raise UnsupportedError(
                "model uses FullyShardedDataParallel (FSDP1), which is not supported. Use FSDP2: "
                "torch.distributed.fsdp.fully_shard."
            )
        if any(map(distributed_internals.is_composable_ddp, modules)):
            raise UnsupportedError("model uses replicate(), which is not supported. Use DistributedDataParallel.")
        self._has_model = model is not None
        self._ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._fsdp: list[Any] = [module for module in modules if distributed_internals.is_fsdp2(module)]
        self._threaded = [module for module in modules if isinstance(module, nn.DataParallel)]
        self.any = bool(self._ddp or self._fsdp)
        self.computes_in_fp16 = torch.float16 in distributed_internals.fsdp_compute_dtypes(self._fsdp)
        # After a forward pass, the model shows other tensors than the optimizer has.
        distributed_internals.fsdp_reshard(self._fsdp)

    def check(self, parameters: ParameterSet) -> None:
        if parameters.any_sharded and not self._has_model:
            raise ValueError("The parameters are DTensors, so the step needs the sharded model. Pass it as model.")
        for optimizer in parameters.optimizers:
            if getattr(optimizer, "parameters_as_bucket_view", False) and any(
                slot.parameter.element_size() == 2 for slot in parameters.slots
            ):
                raise UnsupportedError(
                    "ZeroRedundancyOptimizer(parameters_as_bucket_view=True) cannot work with masters. Turn it off."
                )
        if self._ddp:
            self._check_ddp(parameters)
        elif self._fsdp or parameters.any_sharded:
            from ampstep.distributed.fsdp import check_averaging, check_dtypes, check_fsdp, mesh_group

            check_fsdp(self._fsdp)
            check_dtypes(self._fsdp, parameters)
            check_averaging(self._fsdp, parameters)
            if parameters.any_sharded:
                mesh_group(parameters)

    def _check_ddp(self, parameters: ParameterSet) -> None:
        from ampstep.distributed.ddp import check_ddp

        if self._fsdp or parameters.any_sharded or any(getattr(ddp, "device_mesh", None) for ddp in self._ddp):
            raise UnsupportedError(
                "DDP cannot be combined with FSDP, DTensor parameters or device_mesh. Use fully_shard on a 2-D mesh."
            )
        if any(ddp.process_group is not self._ddp[0].process_group for ddp in self._ddp):
            raise UnsupportedError("model has DDP modules on different process groups. Give each its own step.")
        ours = {slot.in_model for slot in parameters.slots}
        for ddp in self._ddp:
            check_ddp(ddp)
            for name, parameter in ddp.module.named_parameters():
                if name in ddp.parameters_to_ignore and parameter in ours:
                    raise UnsupportedError(
                        f"DDP is told to ignore {name}, and the step would reduce it. Give it a step of its own."
                    )

    def take_over(self, common: Common, accumulator: Accumulator | None) -> Ranks:
        """Takes the reduction of gradients over from the wrappers, and returns the object that does it.

        `accumulator` is `None` under apex, which still changes the gradients after autograd has made them.
        """
        for module in self._threaded:
            keep_autocast_dtype(module)
        if not (self.any or common.parameters.any_sharded):
            if has_several_ranks():
                common.log.warn_once(
                    "unknown ranks",
                    f"There are {dist.get_world_size()} ranks, but the step's parameters are in no DDP or FSDP model, "
                    "so it acts on this rank alone. To reduce gradients, weights and skips across ranks, wrap it.",
                )
            return SingleProcess(common.parameters, common.meter, wrappers_around)
        from ampstep.distributed.ddp import DataParallel
        from ampstep.distributed.fsdp import Sharded

        if self._ddp:
            return DataParallel(common, self._ddp, accumulator)
        return Sharded(common, self._fsdp, accumulator)
