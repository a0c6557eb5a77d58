"""Sending rank 0's buffers to the other ranks once per window, since the step has turned that off in DDP."""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from ampstep.compat import distributed_internals
from ampstep.compat.torch_internals import never_traced
from ampstep.compat.weak_hook import Registration


class BufferBroadcast:
    """Norm layers' statistics are sent as a window ends, so that all ranks validate the same model.

    The loop may want each rank's own values of other buffers, such as counts of tokens. As under plain DDP, those
    wait for the next forward pass. It must be one that trains, so that a rank can validate alone.
    """

    def __init__(self, wrappers: Sequence[DistributedDataParallel]) -> None:
        self._wrappers = [ddp for ddp in wrappers if distributed_internals.ddp_broadcasts_buffers(ddp)]
        self._hooks = [Registration(ddp.register_forward_pre_hook, self._before_forward) for ddp in self._wrappers]
        self.is_due = False

    def after_window(self) -> None:
        self._send(statistics=True)
        self.is_due = bool(self._wrappers)

    @never_traced
    def _before_forward(self, ddp: DistributedDataParallel, _: object) -> None:
        if ddp.training and torch.is_grad_enabled():
            self.send_if_due()

    def send_if_due(self) -> None:
        """A micro-batch calls this too, since a rank with a constant loss runs no forward pass."""
        if self.is_due:
            self.is_due = False
            self._send(statistics=False)

    def _send(self, statistics: bool) -> None:
        for ddp in self._wrappers:
            distributed_internals.ddp_broadcast_buffers(
                ddp, lambda module: bool(getattr(module, "track_running_stats", False)) is statistics
            )
