"""The path of a call when the optimizer evaluates the loss several times per update, as LBFGS and SAM do."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ampstep._validation import Loss, checked_loss
from ampstep.compat.profiling import phase
from ampstep.compat.signals import Uninterrupted
from ampstep.result import StepResult
from ampstep.tensors.precision import Precision
from ampstep.update.closures import Reevaluation
from ampstep.update.decision import Decision
from ampstep.update.micro_batches import MicroBatches
from ampstep.update.pipeline import Pipeline
from ampstep.weights.step_weights import StepWeights


@dataclass(frozen=True, slots=True)
class ClosureBatch:
    """The micro-batch of `step(closure)`, which can be computed again at other weights."""

    closure: Callable[[], Loss]
    weight: float
    retain_graph: bool
    autocast: Callable[[], AbstractContextManager[object]]
    precision: Precision

    def add_to(self, micro_batches: MicroBatches, step: object) -> None:
        with torch.enable_grad(), self.autocast():
            loss = self.closure()
        total = checked_loss(loss, may_be_constant=self.weight == 0)
        micro_batches.add(step, micro_batches.admit(total, self.weight, self.precision), total, self.retain_graph)


@dataclass(frozen=True, slots=True)
class CustomBatch:
    """The micro-batch of `step.custom_backward(function)`, which can be computed again at other weights."""

    function: Callable[[float], object]
    weight: float

    def add_to(self, micro_batches: MicroBatches, step: object) -> None:
        micro_batches.add_custom(step, micro_batches.admit_custom(self.weight), self.function)


def checked_closure(loss: Loss | Callable[[], Loss]) -> Callable[[], Loss]:
    if not callable(loss):
        raise TypeError(
            "This optimizer re-evaluates the loss, so it needs a closure: step(lambda: loss_fn(model(x), y)). If it "
            "does not, pass reevaluate=False."
        )
    return loss


def update_by_reevaluating(
    step: object, batch: ClosureBatch | CustomBatch, pipeline: Pipeline, weights: StepWeights
) -> StepResult:
    """Evaluates `batch` once. Unless that ends in a skip, the optimizer runs and may ask for more evaluations."""

    def evaluate(logs: bool = False) -> Decision:
        pipeline.micro_batches.start_again()
        batch.add_to(pipeline.micro_batches, step)
        return pipeline.measure_and_decide(step, logs)

    pipeline.updater.check()
    decision = evaluate(logs=True)
    with Uninterrupted():
        if decision.reason is None:
            with phase("update"):
                decision = Reevaluation(decision, evaluate, weights, pipeline.ranks).run()
        return pipeline.conclude(step, decision)
