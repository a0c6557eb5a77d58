"""One call for the mixed-precision optimizer step. The names in `__all__` are the whole public interface."""

from ampstep import optim
from ampstep.checkpoint.export import fp32_state_dict
from ampstep.diagnostics.diagnosis import Diagnosis, ParameterDiagnosis
from ampstep.errors import (
    AmpStepError,
    BackwardError,
    CheckpointError,
    NonFiniteError,
    StalledError,
    TrainingCheckError,
    UnsupportedError,
)
from ampstep.hooks.assert_trained import AssertTrained
from ampstep.hooks.base import Hook
from ampstep.hooks.ema import EMA
from ampstep.hooks.grad_norm_logger import GradNormLogger
from ampstep.hooks.history import History, HistoryPoint
from ampstep.hooks.restore_buffers import RestoreBuffers
from ampstep.policies.adaptive_clip import AdaptiveClip
from ampstep.policies.clipping import ClipNorm, ClipValue
from ampstep.policies.decay import biases_and_norms
from ampstep.policies.loss_scale import LossScale
from ampstep.result import StepResult
from ampstep.step import OptimizerStep
from ampstep.storage.compact import Compact
from ampstep.weights.casting import cast_model

__version__ = "0.4.0"

__all__ = [
    "EMA",
    "AdaptiveClip",
    "AmpStepError",
    "AssertTrained",
    "BackwardError",
    "CheckpointError",
    "ClipNorm",
    "ClipValue",
    "Compact",
    "Diagnosis",
    "GradNormLogger",
    "History",
    "HistoryPoint",
    "Hook",
    "LossScale",
    "NonFiniteError",
    "OptimizerStep",
    "ParameterDiagnosis",
    "RestoreBuffers",
    "StalledError",
    "StepResult",
    "TrainingCheckError",
    "UnsupportedError",
    "biases_and_norms",
    "cast_model",
    "fp32_state_dict",
    "optim",
]
