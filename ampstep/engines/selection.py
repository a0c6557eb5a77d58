"""Which engine does the work. The choice is made anew at each update, since the user may change anything."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ampstep.core import torch_internals
from ampstep.core.gradients import Gradients
from ampstep.core.parameters import ParameterSet, Slot
from ampstep.core.validation import one_of
from ampstep.engines import rules
from ampstep.engines.base import Measured, Merge, Update
from ampstep.engines.fused import FusedEngine
from ampstep.engines.torch import engine as torch_engine
from ampstep.errors import UnsupportedError

ENGINES = ("auto", "torch", "numba", "triton")


class Engines:
    """A fused engine where one fits, and the torch engine for the rest. `veto` is a reason to use only the latter."""

    def __init__(self, requested: str, parameters: ParameterSet, veto: str | None) -> None:
        self._requested = one_of("engine", requested, ENGINES)
        self._parameters = parameters
        self._fused: FusedEngine | None = None
        self.active: FusedEngine | None = None
        """The fused engine, while the optimizers allow it."""
        self.name = "torch"
        self.why_not_faster: str | None = None
        if requested == "torch":
            self.why_not_faster = "engine='torch' was asked for"
            return
        trainable = [slot for slot in parameters.slots if slot.parameter.requires_grad]
        obstacle = veto or rules.optimizer_obstacle(parameters) or _sparse_embedding(parameters) or self._load()
        if self._fused is not None:
            obstacle = self._fused.slots_obstacle(trainable)
            self.active = None if obstacle else self._fused
        self._note(obstacle)

    def _load(self) -> str | None:
        device = torch_internals.local(self._parameters.slots[0].parameter).device
        if self._requested == "auto" and device.type != "cpu":
            if device.type == "cuda":
                return "the triton engine has not been verified on a GPU, so only engine='triton' selects it"
            return f"there are no kernels for {device.type}"
        try:
            if self._requested == "triton":
                from ampstep.engines.triton.engine import TritonEngine

                self._fused = TritonEngine()
            else:
                from ampstep.engines.numba.engine import NumbaEngine

                self._fused = NumbaEngine()
        except ImportError as error:
            package = "triton" if self._requested == "triton" else "numba (the extra 'fast')"
            return f"{package} is not installed or does not import: {error}"
        return None

    def _note(self, obstacle: str | None) -> None:
        if obstacle and self._requested != "auto":
            raise UnsupportedError(f"engine={self._requested!r} cannot serve: {obstacle}. Use engine='auto'.")
        self.name = "torch" if obstacle or self._fused is None else self._fused.name
        self.why_not_faster = obstacle

    @property
    def decides_on_device(self) -> bool:
        return self.active is not None and self.active.decides_on_device

    def review(self) -> None:
        """Call when a window closes: a hook may have been put on the optimizer, or taken off."""
        if self._fused is not None:
            obstacle = rules.optimizer_obstacle(self._parameters)
            if obstacle:
                self._note(obstacle)
            self.active = None if obstacle else self._fused

    def measure(self, gradients: Gradients, peaks: bool) -> Measured:
        measured = None if self.active is None else self.active.measure(gradients, peaks)
        return torch_engine.measure(gradients, peaks) if measured is None else measured

    def merge(self, how: Merge, wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> None:
        if wide and (self.active is None or not self.active.merge(how, wide, narrow)):
            torch_engine.merge(how, wide, narrow)

    def fused_for(self, update: Update, refresh_masters: Callable[[Sequence[Slot]], None]) -> FusedEngine | None:
        """The fused engine, ready to run `update`, or `None` if that falls to the torch engine."""
        if self.active is None or not update.gradients.slots:
            return None
        obstacle = self.active.prepare(update, refresh_masters)
        self._note(obstacle)
        return None if obstacle else self.active


def sparse_weights(model: nn.Module | None) -> set[Tensor]:
    modules = () if model is None else model.modules()
    return {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def _sparse_embedding(parameters: ParameterSet) -> str | None:
    sparse = sparse_weights(parameters.model)
    names = (slot.name for slot in parameters.slots if slot.source in sparse and slot.source.requires_grad)
    return next((f"the gradient of {name} is sparse" for name in names), None)
