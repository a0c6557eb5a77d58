"""How the gradients fit into fp16, parameter by parameter, and what to do about it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ampstep.errors import AmpStepError, list_names
from ampstep.gradients.backend import Backend
from ampstep.gradients.closed_window import measurable, real_values_of
from ampstep.gradients.window import Window
from ampstep.policies.loss_scale import Scale
from ampstep.storage.sums import decoded
from ampstep.tensors.precision import Precision
from ampstep.weights.parameters import ParameterSet, Slot

_LARGEST = torch.finfo(torch.float16).max
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
# A value above this is within two doublings of the loss scale from overflow.
_NEAR_OVERFLOW = _LARGEST / 4
# A value that underflowed to 0 looks like a true 0. A second pass at this much more scale tells them apart.
_BOOST = 2.0**12
# Every gradient has a few tiny values, so underflow is reported only from this share on.
_HARMFUL_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class ParameterDiagnosis:
    """One trainable parameter's gradient on this rank. Shares are of its non-zero values, at the current loss scale."""

    name: str
    grad_norm: float | None
    """The L2 norm of the true gradient, or `None` if the parameter got none."""
    underflow: float
    """The share below 2⁻¹⁴, where fp16 loses digits, including those that became 0."""
    near_overflow: float
    """The share above a quarter of fp16's largest value, or not finite."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What `step.diagnose()` returns. `str()` of it is a table that ends in the advice."""

    loss_scale: float
    parameters: tuple[ParameterDiagnosis, ...]
    advice: tuple[str, ...]

    def __str__(self) -> str:
        width = max([len("parameter"), *(len(each.name) for each in self.parameters)])
        lines = [
            f"Gradients against fp16's range, at a loss scale of {self.loss_scale:g}",
            f"{'parameter':{width}}  {'norm':>9}  underflow  near overflow",
        ]
        for each in self.parameters:
            norm = "none" if each.grad_norm is None else f"{each.grad_norm:.3g}"
            lines.append(f"{each.name:{width}}  {norm:>9}  {each.underflow:9.1%}  {each.near_overflow:13.1%}")
        return "\n".join([*lines, *self.advice])


class Diagnoser:
    """Makes a `Diagnosis` of the open window, or of backward passes of its own."""

    def __init__(self, parameters: ParameterSet, backend: Backend, scale: Scale, precision: Precision) -> None:
        self._parameters, self._backend, self._scale, self._precision = parameters, backend, scale, precision

    def diagnose(self, window: Window, loss: Tensor | None) -> Diagnosis:
        in_fp16 = self._precision.compute_dtype is torch.float16 or (
            self._precision is Precision.APEX and self._scale.in_use
        )
        boosted: dict[Slot, Tensor] = {}
        if loss is not None:
            scale = self._scale.value
            unit = scale if self._scale.in_gradients else 1.0
            if in_fp16 and self._scale.in_gradients:
                boosted = self._backward_aside(loss, unit * _BOOST)
            sums, loss_is_finite = self._backward_aside(loss, unit), bool(loss.isfinite())
        elif window.loss_sum is not None:
            scale, unit = window.loss_scale, 1 / window.unscale(window.share)
            sums, loss_is_finite = window.sums, bool(window.loss_sum.isfinite())
        else:
            raise AmpStepError("diagnose() has no gradients to look at, since no window is open. Call diagnose(loss).")

        with self._backend.own_arithmetic():
            rows, peak = self._rows(sums, boosted, unit, scale)
        advice = _advice(rows, scale, peak, in_fp16, loss_is_finite)
        return Diagnosis(scale, tuple(rows), tuple(advice or ["Nothing looks wrong."]))

    def _rows(
        self, sums: dict[Slot, Tensor], boosted: dict[Slot, Tensor], unit: float, scale: float
    ) -> tuple[list[ParameterDiagnosis], float]:
        """A row for each trainable parameter, and the largest magnitude among the scaled gradients."""
        rows, peak = [], 0.0
        for slot in self._parameters.slots:
            if slot in sums:
                true = _magnitudes(sums[slot]) / unit
                scaled = true * scale
                vanished = (scaled == 0) & (_magnitudes(boosted[slot]) > 0) if slot in boosted else scaled < 0
                nonzero = max(1, int(((scaled != 0) | vanished).sum()))
                small = int((((scaled > 0) & (scaled < _SMALLEST_NORMAL)) | vanished).sum())
                large = int((~(scaled <= _NEAR_OVERFLOW)).sum())
                rows.append(ParameterDiagnosis(slot.name, float(true.norm()), small / nonzero, large / nonzero))
                peak = max(peak, float(scaled.max()) if scaled.numel() else 0.0)
            elif slot.in_model.requires_grad:
                rows.append(ParameterDiagnosis(slot.name, None, 0.0, 0.0))
        return rows, peak

    def _backward_aside(self, loss: Tensor, factor: float) -> dict[Slot, Tensor]:
        """The gradients of `factor * loss`, outside any window. The graph is kept, so the loss can still be used."""
        scratch, drift = Window(), self._scale.drift()
        scratch.is_exact = True
        # Gradients that did not come through the step are put back too, for the next micro-batch to report.
        everything = [*self._parameters.sources, *(parameter for _, parameter in self._parameters.outsiders())]
        kept = [(parameter, parameter.grad) for parameter in everything]
        try:
            for parameter, _ in kept:
                parameter.grad = None
            self._backend.backward(loss, factor, scratch, retain_graph=True)
        finally:
            self._parameters.clear_grads()
            self._scale.align(*drift)
            for parameter, grad in kept:
                parameter.grad = grad
        return scratch.sums


def _magnitudes(gradient: Tensor) -> Tensor:
    return real_values_of(decoded(measurable(gradient))).detach().cpu().double().abs()


def _advice(
    rows: list[ParameterDiagnosis], scale: float, peak: float, in_fp16: bool, loss_is_finite: bool
) -> list[str]:
    advice = []
    broken = [row.name for row in rows if row.grad_norm is not None and not math.isfinite(row.grad_norm)]
    starved = [row.name for row in rows if row.underflow >= _HARMFUL_SHARE]
    if not loss_is_finite:
        cure = ", or use bf16 if activations overflow" if in_fp16 else ""
        advice.append(
            f"The loss is not finite, and no loss scale can cure that. Check the batch and the weights{cure}."
        )
    elif broken and in_fp16 and scale > 1:
        advice.append(f"Gradients overflow in {list_names(broken)}: lower the scale. A dynamic one does so by itself.")
    elif broken:
        advice.append(
            f"Gradients are not finite in {list_names(broken)}, though the loss is. "
            f"{'Use bf16, or find' if in_fp16 else 'Find'} the operation with torch.autograd.detect_anomaly()."
        )
    elif in_fp16 and starved and peak * 4 <= _NEAR_OVERFLOW:
        room = 2.0 ** math.floor(math.log2(_NEAR_OVERFLOW / peak)) if peak else _BOOST
        advice.append(f"Gradients underflow in {list_names(starved)}: raise the scale, to as much as {scale * room:g}.")
    elif in_fp16 and starved:
        advice.append(
            f"Gradients underflow in {list_names(starved)}, and others leave no room for more scale: use bf16."
        )
    elif in_fp16 and (tight := [row.name for row in rows if row.near_overflow]):
        advice.append(f"Gradients are near overflow in {list_names(tight)}. That is normal for a dynamic scale only.")
    if unused := [row.name for row in rows if row.grad_norm is None]:
        advice.append(f"No gradient reaches {list_names(unused)}. Look for a detach() or an unused layer.")
    if dead := [row.name for row in rows if row.grad_norm == 0 and not row.underflow]:
        advice.append(f"The gradient is all zeros in {list_names(dead)}. Look for dead activations or a zero factor.")
    return advice
