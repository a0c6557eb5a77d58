"""A default device for the tests' own tensors only.

torch's would also put optimizers' step counts on the GPU, which several cannot work with. And it would hide the step's
mistakes: a tensor that it forgets to place, or one that it makes on the host and uploads.
"""

import sys
from pathlib import Path

import torch
from torch.utils._device import DeviceContext, _device_constructors

import ampstep

_TORCH = Path(torch.__file__).parent
_UNAIDED = tuple(
    map(str, [Path(ampstep.__file__).parent, *(_TORCH / name for name in ("optim", "distributed", "amp"))])
)
_GO_BETWEENS = (__file__, *(str(_TORCH / name) for name in ("overrides.py", "utils/_device.py")))


class DefaultDevice(DeviceContext):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        # torch.compile traces this method too, and cannot follow a look at the stack.
        if function in _device_constructors() and not torch.compiler.is_compiling() and _caller().startswith(_UNAIDED):
            return function(*args, **(kwargs or {}))
        return super().__torch_function__(function, types, args, kwargs)


def _caller():
    frame = sys._getframe()
    while frame.f_code.co_filename in _GO_BETWEENS or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_code.co_filename
