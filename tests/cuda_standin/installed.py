"""Importing this installs the stand-in: the compiled part, and `torch.cuda`'s functions on top of it."""

from tests.cuda_standin import build

library = build.load()

import contextlib  # noqa: E402
import ctypes  # noqa: E402
import warnings  # noqa: E402

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  It would ask a GPU for its properties, if it found one at import.

from tests.cuda_standin import cuda_habits  # noqa: E402

NAME = "CUDA stand-in"

_callbacks = [None]


@contextlib.contextmanager
def listening(listener):
    """`listener(what, waits)` hears of each transfer, recorded event and wait. With `None`, nobody does."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_bool)
    _callbacks.append(listener and signature(lambda what, waits: listener(what.decode(), waits)))
    library.listen_with(_callbacks[-1])
    try:
        yield
    finally:
        library.listen_with(_callbacks[-2])
        _callbacks.pop()


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return -1 if index is None else index


def _replace_cuda_functions():
    def constant(value):
        return lambda *_, **__: value

    vars(torch.cuda).update(
        _lazy_init=constant(None),
        _exchange_device=library.exchange_device,
        _maybe_exchange_device=library.exchange_device,
        current_device=lambda: library.exchange_device(-1),
        set_device=lambda device: library.exchange_device(_index(device)),
        device_count=constant(2),
        get_device_capability=constant((9, 0)),
        get_device_name=constant(NAME),
        is_available=constant(True),
        is_bf16_supported=constant(True),
        is_current_stream_capturing=constant(False),
        synchronize=lambda device=None: library.synchronize(),
        # The devices draw from the CPU's generator.
        manual_seed_all=constant(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        make_graphed_callables=cuda_habits.graphed,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda stream: contextlib.nullcontext(),
    )


def _replace_storage_methods():
    """A CPU build refuses to construct a "cuda" storage, which deepcopy, torch.load and FSDP2 do."""
    storage_class, resize = torch.UntypedStorage, torch.UntypedStorage.resize_

    def copy(storage, device):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.to(device, copy=True).untyped_storage()

    def to(storage, *, device, non_blocking=False):
        return storage if storage.device == device else copy(storage, device)

    def resize_unless_shrinking(storage, size):
        return storage if storage.device.type == "cuda" and size <= storage.nbytes() else resize(storage, size)

    storage_class.clone = lambda storage: copy(storage, storage.device)
    storage_class.to, storage_class.resize_ = to, resize_unless_shrinking


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    library.install()
    _kernels = cuda_habits.register()
_replace_cuda_functions()
_replace_storage_methods()
