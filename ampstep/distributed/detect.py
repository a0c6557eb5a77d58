"""Finding out from the model how it is spread over ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampstep.compat import distributed_internals
from ampstep.compat.data_parallel import keep_autocast_dtype
from ampstep.distributed.base import Common, Ranks
from ampstep.distributed.single import SingleProcess
from ampstep.errors import UnsupportedError
from ampstep.gradients.accumulator import Accumulator
from ampstep.weights.parameters import ParameterSet


class Wrappers:
    """The DDP, FSDP and `nn.DataParallel` modules within a model.

    The modules that drive them are imported only when needed: some builds of torch have no `torch.distributed`.
    """

    def __init__(self, model: nn.Module | None) -> None:
        modules = [] if model is None else list(model.modules())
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
            if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
                common.log.warn_once(
                    "unknown ranks",
                    f"There are {dist.get_world_size()} ranks, but the step was given "
                    f"{'a model that is not wrapped' if self._has_model else 'model=None'}, so it acts on this rank "
                    "alone. To reduce gradients, weights and skips across ranks, pass the DDP or FSDP model as model.",
                )
            return SingleProcess(common.parameters, common.meter)
        from ampstep.distributed.ddp import DataParallel
        from ampstep.distributed.fsdp import Sharded

        if self._ddp:
            return DataParallel(common, self._ddp, accumulator)
        return Sharded(common, self._fsdp, accumulator)
