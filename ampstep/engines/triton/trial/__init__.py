"""Each compiled kernel runs on scratch tensors, and is compared with plain torch, before it gets any of the user's.

A trial launches the very build that the run is about to need, so it compiles nothing of its own.
"""

from collections.abc import Callable
from functools import cache

import torch

from ampstep._log import logger
from ampstep.compat.signals import keeping_signal_handlers
from ampstep.engines.base import ENGINE_VARIABLE, TrialFailed
from ampstep.engines.triton.compilation import IS_INTERPRETED
from ampstep.engines.triton.launches import launching_on
from ampstep.engines.triton.trial import conversion, decision, sums, update
from ampstep.engines.triton.trial.scratch import WrongResult
from ampstep.errors import AmpStepError
from ampstep.tensors import offload

_ATTEMPTS: dict[str, Callable[..., None]] = {
    "measure": sums.try_measure,
    "total": sums.try_total,
    "merge": sums.try_merge,
    "add": sums.try_add,
    "convert": conversion.try_convert,
    "decide": decision.try_decide,
    "apply": update.try_apply,
}


def require(device: torch.device, kernel: str, *build: object) -> None:
    """Raises `TrialFailed`, unless the kernel passes. A pass lasts for the process, as the compiled code does.

    `build` has the arguments of the function of that name in `launches.py`.
    """
    if not IS_INTERPRETED:
        attempt(device, device in offload.devices_in_use, kernel, *build)


@cache
def attempt(device: torch.device, is_offloaded: bool, kernel: str, *build: object) -> None:
    """Once a device has offloaded tensors, its trials are made anew, and `Scratch` is offloaded too."""
    # An error that the user's own kernels have left on the device comes out here, and is not blamed on ours.
    torch.cuda.current_stream(device).synchronize()
    way_out = f"start again with the environment variable {ENGINE_VARIABLE}=torch-fused, which engine='auto' obeys"
    logger.info("Trying the triton kernel %r on %s. If the process ends here, %s.", kernel, device, way_out)
    try:
        # A process's first compilation leaves LLVM's handlers behind, which swallow a scheduler's SIGUSR1.
        with keeping_signal_handlers(), launching_on(device):
            _ATTEMPTS[kernel](device, *build)
    except torch.OutOfMemoryError:
        raise  # This says nothing of the kernel, and a framework may retry with a smaller batch.
    except Exception as error:
        cause = f"the triton kernel {kernel!r} failed its trial on {device} ({_summary(error)})"
        if not _still_works(device):
            raise AmpStepError(
                f"This process cannot use its GPU any more: {cause}. To train without it, {way_out}."
            ) from error
        raise TrialFailed(cause) from error


def _summary(error: BaseException) -> str:
    """The root cause in one line. Triton wraps an error, and quotes source, for each function that it was compiling."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split())
    text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    return text if isinstance(error, WrongResult) else f"{type(error).__name__}: {text}"


def _still_works(device: torch.device) -> bool:
    """Whether the GPU is usable. After an illegal access or instruction, CUDA fails every later call of the process."""
    try:
        torch.cuda.current_stream(device).synchronize()
    except RuntimeError:
        return False
    return True
