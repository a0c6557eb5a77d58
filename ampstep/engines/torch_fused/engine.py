"""The default engine where the package's own kernels are absent or have failed. It launches only torch's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ampstep.engines.base import Update
from ampstep.engines.decision import DeviceDecision
from ampstep.engines.fused import FusedEngine, Shapes
from ampstep.engines.plan import Plan
from ampstep.engines.rules.base import Rule
from ampstep.engines.torch import engine as torch_engine
from ampstep.engines.torch_fused import edits, kernels
from ampstep.engines.torch_fused.blocks import CAPACITY, Scratch, blocks_of
from ampstep.engines.torch_fused.infinite_weights import InfiniteWeights
from ampstep.engines.torch_fused.kernels import Lists, Settings
from ampstep.engines.torch_fused.passes import SecondPass
from ampstep.gradients.closed_window import Gradients
from ampstep.gradients.norms import Forecast, NormLimit
from ampstep.tensors import multi_tensor
from ampstep.tensors.merging import Merge

# On a GPU, looking for edited weights moves a third of the bytes that copying edits into the masters does, but a find
# wastes the queued update. Whoever edits weights tends to do so again, so this many updates then copy without looking.
_UPDATES_THAT_EXPECT_EDITS = 100


class TorchFusedEngine(FusedEngine):
    """Runs Adam, AdamW, SGD and Adagrad on fp32 weights and masters. On CUDA the device decides the update."""

    name = "torch-fused"
    writes_gradients = True
    is_compact = bears_huge_norms = False

    def __init__(self) -> None:
        super().__init__()
        self._scratch = Scratch()
        self._infinite = InfiniteWeights()
        self._expecting_edits = 0

    def why_unsupported_hardware(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None if device.type in CAPACITY else f"it runs on a CPU and on CUDA, and the parameters are on {device}"

    def why_unsupported_rule(self, rule: Rule, device: torch.device) -> str | None:
        if device.type == "meta":  # The parameters have yet to be placed.
            return None
        return self.why_unsupported_hardware(device, torch.float32) or kernels.why_missing(rule, device.type)

    def decides_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def forget_weights(self) -> None:
        self._plans, self._infinite = {}, InfiniteWeights()

    def measure(self, gradients: Gradients, peaks: bool) -> Tensor:
        self._infinite.look_at(gradients.slots)
        return torch_engine.measure(gradients, peaks)

    @torch.no_grad()
    def _merge(self, how: Merge, shapes: Shapes, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        if how is Merge.COPY:
            multi_tensor.copy_(wide, narrow)
            return
        if shapes.launch_data is None:
            shapes.launch_data = blocks_of(narrow, range(len(narrow)), self._scratch)
        for block in shapes.launch_data:
            if how is Merge.EDITS:
                edits.adopt(block, block.pick(wide), block.pick(narrow))
            elif len(block.indices) == 1 and shapes.device.type == "cuda":
                block.pick(wide)[0].add_(block.pick(narrow)[0])
            else:  # An addition of two dtypes is a launch per tensor on a GPU, and a full-size copy on a CPU.
                _, staged = block.staged(torch.float32)
                multi_tensor.copy_(staged, block.pick(narrow))
                multi_tensor.add_(block.pick(wide), staged)

    def _second_pass(self, plan: Plan, update: Update) -> SecondPass:
        if plan.launch_data is None:
            self._infinite.look_at(plan.slots)  # Another engine may have measured this window.
            plan.launch_data = SecondPass(plan, update.gradients.tensors, self._scratch, self._infinite.found())
        second_pass: SecondPass = plan.launch_data
        return second_pass

    @torch.no_grad()
    def _apply(self, plan: Plan, update: Update) -> None:
        factors = list(dict.fromkeys(update.factors[group] for group in plan.formulas))
        scales = [
            None
            if each == 1 or update.limit is not None
            else torch.full((), 1 / each, dtype=torch.float32, device=plan.device)
            for each in factors
        ]

        def launch(settings: Settings, lists: Lists) -> None:
            if update.limit is not None:
                multi_tensor.mul_(lists.gradients, factors[settings.scale])
                multi_tensor.clamp_(lists.gradients, update.limit)
            kernels.run(settings, lists, scales[settings.scale], None)

        def scale_of(group: int) -> int:
            return factors.index(update.factors[group])

        self._second_pass(plan, update).run(update, scale_of, launch, adopts_edits=True, is_certain=True)

    def can_decide(self, forecast: Forecast, limit: NormLimit) -> bool:
        return forecast.numbers[0].is_cuda and DeviceDecision.serves(forecast, limit)

    @torch.no_grad()
    def decide_and_apply(
        self, parts: Sequence[Update], forecast: Forecast, limit: NormLimit
    ) -> tuple[list[float], bool]:
        passes = [self._second_pass(self._plan_for(part), part) for part in parts]
        adopts = self._expecting_edits > 0
        flags = [] if adopts else [flag for each in passes for flag in each.edit_flags()]
        decision = DeviceDecision(forecast, limit, flags)
        grad_scales = decision.scales.float().unbind()

        def launch(settings: Settings, lists: Lists) -> None:
            kernels.run(settings, lists, grad_scales[settings.scale], decision.found_inf)

        for each, part in zip(passes, parts, strict=True):
            each.run(part, decision.scale_of, launch, adopts_edits=adopts, is_certain=False)
        values, applies, found_edits = decision.wait()
        self._expecting_edits = _UPDATES_THAT_EXPECT_EDITS if found_edits else max(0, self._expecting_edits - 1)
        return values, applies

    @torch.no_grad()
    def _finish(self, plan: Plan) -> None:
        plan.launch_data.finish()
