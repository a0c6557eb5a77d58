"""What can go wrong with a kernel on a user's machine. Each function plants one fault, given a `MonkeyPatch`."""

import re
from collections import defaultdict

import torch
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.errors import PTXASError

from ampstep.engines.triton import kernels
from ampstep.engines.triton.trial import attempt
from tests.ptx_standin.driver import Launcher


def forget_trials():
    """As in a new process."""
    attempt.cache_clear()


def wrong_instruction(patch, kernel, pattern, replacement, count=0, must_have=True):
    ptx = Launcher.ptx

    def edited(launcher):
        if launcher.name != kernel:
            return ptx(launcher)
        text, found = re.subn(pattern, replacement, ptx(launcher), count=count)
        if must_have and not found:
            raise SystemExit(f"{kernel} has no {pattern}")  # The trial would take any Exception for the fault.
        return text

    forget_trials()
    patch.setattr(Launcher, "ptx", edited)


def failing_compiler(patch, kernel):
    def assemble(backend, source, metadata, *rest):
        if metadata["name"] == kernel:
            raise PTXASError("ptxas fatal: Unsupported .version")
        return make_cubin(backend, source, metadata, *rest)

    make_cubin, function = CUDABackend.make_cubin, getattr(kernels, kernel)
    forget_trials()
    patch.setattr(CUDABackend, "make_cubin", assemble)
    patch.setattr(function, "device_caches", defaultdict(function.create_binder))
    patch.setenv("TRITON_ALWAYS_COMPILE", "1")


def failing_launch(patch, kernel, is_fatal=False):
    """After a fatal one, CUDA answers every wait with the same error."""

    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def launch(launcher, *arguments):
        if launcher.name != kernel:
            return call(launcher, *arguments)
        if is_fatal:
            patch.setattr(torch.cuda.Stream, "synchronize", fail)
            fail()
        raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")

    call = Launcher.__call__
    forget_trials()
    patch.setattr(Launcher, "__call__", launch)
