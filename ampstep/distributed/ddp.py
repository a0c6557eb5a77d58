"""DistributedDataParallel. Its own reduction is turned off, and the step reduces fp32 sums once per update.

DDP decides in the forward pass whether to reduce, before anyone knows that the window will close, and it reduces
16-bit gradients in 16 bits. The step's collectives are the same with and without overlap: the table of scalars, then
each bucket. Overlap only starts buckets earlier, so ranks need not agree on it, unless the backward pass has
collectives of its own that the buckets could overtake.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ampstep.compat import distributed_internals
from ampstep.distributed import collectives
from ampstep.distributed.base import BackwardPlan, Common
from ampstep.distributed.buckets import IN_FLIGHT, BucketPlan, Reduction
from ampstep.distributed.buffers import BufferBroadcast
from ampstep.distributed.exchanges import adding_nothing, has_exchange
from ampstep.distributed.multi_rank import MultiRank
from ampstep.distributed.totals import REFERENCE, SUMMARY_LENGTH
from ampstep.errors import AmpStepError, UnsupportedError
from ampstep.gradients.accumulator import Accumulator
from ampstep.gradients.arrival import EarlyBuckets
from ampstep.gradients.closed_window import Gradients, widened
from ampstep.gradients.norms import ANY_NUMBER, Forecast, ScaledNorms
from ampstep.gradients.window import Totals, Window
from ampstep.tensors.layout import LayoutGuard
from ampstep.tensors.streams import wait_for_all_streams
from ampstep.tensors.transfers import Measured, read
from ampstep.weights.parameters import Slot


def check_ddp(ddp: DistributedDataParallel) -> None:
    if mode := distributed_internals.ddp_special_mode(ddp):
        fix = "A rank that runs out of data passes any batch with weight=0." if mode == "Join" else "Turn it off."
        raise UnsupportedError(f"DDP's {mode} cannot work with the step, which reduces gradients itself. {fix}")
    if hook := distributed_internals.ddp_comm_hook_name(ddp):
        raise UnsupportedError(
            f"DDP has the communication hook {hook}, which would never run: the step reduces gradients itself, in "
            "fp32. Do not call register_comm_hook."
        )


class _Takeover:
    """Keeps DDP from reducing while it lives. Steps on one model share it, so DDP resumes when the last is gone."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        weakref.finalize(self, _give_back, weakref.ref(ddp), ddp.static_graph)
        distributed_internals.ddp_free_buckets(ddp)
        _stop_reducing(ddp)


def _stop_reducing(ddp: DistributedDataParallel) -> None:
    # With `require_forward_param_sync` on, the next forward pass would overwrite this rank's buffers in a window that
    # was resumed from a checkpoint.
    ddp.static_graph = ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False
    distributed_internals.ddp_forget_forward(ddp)


def _give_back(reference: "weakref.ref[DistributedDataParallel]", static_graph: bool) -> None:
    if (ddp := reference()) is None:
        return
    ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True
    ddp.static_graph = static_graph
    distributed_internals.DdpRestart(ddp)


_takeovers: "weakref.WeakValueDictionary[int, _Takeover]" = weakref.WeakValueDictionary()


def _take_over(ddp: DistributedDataParallel) -> _Takeover:
    return _takeovers.get(id(ddp)) or _takeovers.setdefault(id(ddp), _Takeover(ddp))


@dataclass(slots=True)
class _Round:
    """The collectives of the window that is closing."""

    table: Tensor
    table_work: Any
    reduction: Reduction
    flags: Tensor | None = None
    """How many ranks used each slot, had a late gradient, communicated, and failed. It is set after the last bucket."""


class DataParallel(MultiRank):
    """Reduces each rank's sums in buckets. Except under apex, they are sent during the last backward pass."""

    def __init__(self, common: Common, wrappers: list[DistributedDataParallel], sums: Accumulator | None) -> None:
        super().__init__(common, wrappers[0].process_group, common.parameters.slots[0].in_model.device)
        self._wrappers, self._bucket_bytes = wrappers, wrappers[0].bucket_bytes_cap
        # DDP may have queued its broadcast of the weights on a side stream, which nothing else is going to wait for.
        wait_for_all_streams(common.parameters.sources)
        self._takeovers = [_take_over(ddp) for ddp in wrappers]
        self._buffers = BufferBroadcast(wrappers)
        self._mixes = any(isinstance(m, nn.SyncBatchNorm) for ddp in wrappers for m in ddp.modules())
        """Whether backward passes send gradients between ranks."""
        self._harmless_counts: set[int] = set()
        self._collectives_at_last_call = 0
        self._backward_communicated = False
        self._overlaps, self._compact = sums is not None, None if sums is None else sums.compact
        self._trainable: set[Slot] = set()
        self._plan: tuple[LayoutGuard, BucketPlan] | None = None
        self._round: _Round | None = None

    def let_go(self) -> None:
        """Drops the references to the wrappers when the run is over, so that they can be freed. Saving still works."""
        self._wrappers, self._takeovers, self._facts = [], [], None
        self._buffers = BufferBroadcast([])

    def check(self) -> None:
        for ddp in self._wrappers:
            check_ddp(ddp)
            if ddp.require_backward_grad_sync:
                _stop_reducing(ddp)  # Frameworks turn it back on, and so does the end of a `no_sync()`.

    def settings(self) -> dict[str, object]:
        return {
            "DDP's bucket_cap_mb": self._bucket_bytes / 2**20,
            "DDP's broadcast_buffers": list(map(distributed_internals.ddp_broadcasts_buffers, self._wrappers)),
            "the use of SyncBatchNorm, or of a loss that gathers from all ranks": self._mixes,
        }

    def peak_in_backward(self, arriving: int, waiting: int, tied: set[Tensor]) -> int:
        slots = [slot for slot in self.slots if slot.in_model.requires_grad]
        plan = BucketPlan(slots, self._parameters, self._bucket_bytes)
        sizes = sorted(4 * (each.stretch or each.size) for each in plan.buckets) or [0]
        if plan.is_compact or plan.is_offloaded:
            return arriving + waiting + (IN_FLIGHT + 1) * sizes[-1]
        # A bucket is filled while the sums that go into it are still there.
        return waiting + max(arriving, sizes[-1] * 3 // 2)

    def _inside(self) -> set[Tensor]:
        return {parameter for ddp in self._wrappers for parameter in ddp.module.parameters()}

    def plan_backward(self, window: Window, loss: Tensor | None, weight: float) -> BackwardPlan:
        self._buffers.send_if_due()
        if not self._mixes and loss is not None and loss.requires_grad:
            # Walking the graph is slow, so it is done only when the number of collectives between two calls is new.
            between = distributed_internals.collectives_so_far(self._group) - self._collectives_at_last_call
            if between not in self._harmless_counts:
                self._mixes = has_exchange(loss)
                self._harmless_counts.add(between)
        if self._mixes or loss is None:
            return self._reference.plan(window, loss, weight)
        self._reference.release()
        return super().plan_backward(window, loss, weight)

    @contextlib.contextmanager
    def during_backward(
        self, window: Window, plan: BackwardPlan, closes: bool, one_pass: bool
    ) -> Iterator[EarlyBuckets | None]:
        self._trainable.update(slot for slot in self._parameters.slots if slot.in_model.requires_grad)
        try:
            with contextlib.ExitStack() as stack:
                if plan.runs and plan.weight == 0:
                    stack.enter_context(adding_nothing(plan.loss, self._parameters.sources, self._mixes))
                overlaps = closes and one_pass and self._overlaps and not self._mixes
                buckets = self._early_buckets(window) if overlaps else None
                before = distributed_internals.collectives_so_far(self._group)
                yield buckets
                self._collectives_at_last_call = distributed_internals.collectives_so_far(self._group)
                own = self._round.reduction.collectives if self._round else 0
                # User code may have collectives that have nothing to do with gradients.
                self._backward_communicated |= one_pass and self._collectives_at_last_call - before > own
        except Exception:
            if closes:
                self._tell_of_failure(window)
            raise

    def _begin(self, window: Window) -> Reduction:
        if self._round is None:
            table = self._own_table(window)
            work = collectives.all_reduce(table, self._group, async_op=True)
            self._round = _Round(table, work, self._reduction(self._current_plan(window), table, work))
        return self._round.reduction

    def _reduction(self, plan: BucketPlan, table: Tensor, work: Any) -> Reduction:
        rank, compact = self.rank, self._compact if plan.is_compact or plan.is_offloaded else None

        @cache
        def ratio() -> Tensor:
            work.wait()
            references = table[:, REFERENCE]
            return (references[rank] / references.max()).nan_to_num_(0.0)

        return Reduction(plan, self._group, ratio, compact)

    def _current_plan(self, window: Window) -> BucketPlan:
        # A parameter that was frozen in mid-window may have a sum on some rank.
        wanted = self._trainable | window.sums.keys()
        slots = [slot for slot in self.slots if slot in wanted or slot.in_model.requires_grad]
        sources = [slot.in_model for slot in slots]
        if self._plan is None or self._plan[1].slots != slots or not self._plan[0].holds_for(sources):
            self._plan = LayoutGuard(sources), BucketPlan(slots, self._parameters, self._bucket_bytes)
        return self._plan[1]

    def _early_buckets(self, window: Window) -> EarlyBuckets | None:
        """Begins the window's collectives. The last bucket is never early: it carries flags about the whole pass."""
        reduction = self._begin(window)
        assert self._plan is not None
        early = self._plan[1].buckets[:-1]
        if not early or any(bucket.device != self._device for bucket in early):
            return None  # With several devices, autograd's threads would send the buckets in no fixed order.
        return EarlyBuckets([bucket.slots for bucket in early], reduction.start_next)

    def _finish(self, window: Window, reduction: Reduction, failed: bool) -> tuple[Gradients, Tensor]:
        """Sends the remaining buckets. Returns the reduced sums of all slots, and the flags summed over the ranks."""
        assert self._plan is not None
        plan, sums = self._plan[1], window.sums
        used = [(slot in sums or slot in reduction.had_sum) and slot not in window.weightless for slot in plan.slots]
        late = any(slot in sums for bucket in plan.buckets[: reduction.started] for slot in bucket.slots)
        own = torch.tensor([*used, late, self._backward_communicated, failed], dtype=torch.float32, device="cpu")
        tensors, flags = reduction.finish(sums, own)
        assert flags is not None
        return Gradients(plan.slots, tensors), flags

    def _tell_of_failure(self, window: Window) -> None:
        """Joins this window's collectives after a failure on this rank, so that the others do not hang."""
        with contextlib.suppress(Exception):  # The first error is the one to report.
            window.sums.clear()
            self._parameters.clear_grads()
            self._finish(window, self._begin(window), failed=True)

    def reduce(self, window: Window) -> Gradients:
        gradients, flags = self._finish(window, self._begin(window), failed=False)
        assert self._round is not None
        self._round.flags = flags
        return gradients

    def numbers_to_read(self, window: Window, gradients: Gradients) -> Sequence[Measured]:
        closing = self._round
        assert closing is not None and closing.flags is not None
        closing.table_work.wait()
        return self._meter.measure(gradients), closing.flags, self._table.summary(closing.table)

    def forecast(self, window: Window, gradients: Gradients, numbers: Sequence[Tensor]) -> Forecast:
        used, expected = self._as_last_time(gradients.slots, gradients)
        bounds = [*used, (0, 0), ANY_NUMBER, (0, 0), *self._table.ordinary(window)]
        divisor = numbers[-1][0] * window.scale
        return Forecast(numbers, gradients.slots, bounds, expected, divisor)

    def _interpret(
        self, window: Window, gradients: Gradients, values: list[float]
    ) -> tuple[Gradients, ScaledNorms, Totals]:
        closing, self._round = self._round, None
        assert closing is not None and closing.flags is not None and self._plan is not None
        table_start = len(values) - SUMMARY_LENGTH
        flags_start = table_start - len(closing.flags)
        measured, (*used, late, communicated, failed) = values[:flags_start], values[flags_start:table_start]
        if failed:
            raise AmpStepError("Another rank raised in this window's last backward pass, so all ranks dropped it.")
        if late:
            # Reentrant checkpointing gave a parameter more gradient after its bucket had left, so the rest is sent now.
            self._overlaps = False
            rest, _ = self._reduction(self._plan[1], closing.table, closing.table_work).finish(window.sums)
            gradients.tensors = [widened(a) + widened(b) for a, b in zip(gradients.tensors, rest, strict=True)]
            gradients.described = None
            measured = read(self._meter.measure(gradients))
        totals, weights = self._read_summary(values[table_start:])
        if communicated and not self._mixes:
            self._expect_mixing(weights.alike)
        gradients = gradients.select(used)
        self._last_used = set(gradients.slots)
        kept = [value for index, value in enumerate(measured) if used[index % len(used)]]
        return gradients, ScaledNorms.of(kept, gradients), totals

    def _expect_mixing(self, ranks_alike: bool) -> None:
        """Notes that backward passes exchange gradients between ranks, although the loss's graph did not show it."""
        self._mixes = True
        if not ranks_alike:
            raise UnsupportedError(
                "The backward pass exchanges gradients between ranks in code that the step cannot look into, such as a "
                "compiled graph. The ranks had different weights, so this window was dropped; later ones are right. "
                "Run the backward pass inside step.custom_backward."
            )

    def after_window(self) -> None:
        self._trainable = set()
        self._buffers.after_window()
        self._collectives_at_last_call = distributed_internals.collectives_so_far(self._group)

    def forget_window(self) -> None:
        super().forget_window()
        self._trainable, self._round = set(), None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "overlaps": self._overlaps,
            "mixes": self._mixes,
            "buffers_are_due": self._buffers.is_due,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._overlaps = self._overlaps and state.get("overlaps", True)
        self._mixes |= state.get("mixes", False)
        self._buffers.is_due = state.get("buffers_are_due", False)
