"""Importing this installs the stand-in: the compiled part, and `torch.cuda`'s functions on top of it."""

from tests.cuda_standin import build

library = build.load()

import contextlib  # noqa: E402
import ctypes  # noqa: E402
import os  # noqa: E402
import warnings  # noqa: E402

# Triton has no driver here, unless the PTX stand-in brings one. It reads this when torch's compiler imports it.
os.environ.setdefault("TRITON_INTERPRET", "1")

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  It would ask a GPU for its properties, if it found one at import.

from tests.cuda_standin import between_devices, cuda_habits  # noqa: E402

NAME = "CUDA stand-in"
_CUDA = torch.autograd.DeviceType.CUDA.value


class _Properties:
    """Only what transformers and the packages that it imports ask for. torch.compile needs more."""

    name, major, minor, total_memory = NAME, 9, 0, 80 * 2**30

    def __getattr__(self, name):
        raise AttributeError(f"the stand-in lacks the device property {name}")


_PROPERTIES = _Properties()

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


def note_use(address: int, writes: bool) -> None:
    """Work on the current stream reads or writes the allocation that holds `address`."""
    library.note_use(ctypes.c_void_p(address), ctypes.c_bool(writes))


def take_hazards() -> list[str]:
    """The races between streams since the last call. It does not wait for any stream."""
    library.take_hazards.restype = ctypes.c_char_p
    return library.take_hazards().decode().splitlines()


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index_or_current(device)))

    @property
    def cuda_stream(self):
        """As CUDA's handles: 0 for each device's default stream, and otherwise unique."""
        return self.stream_id and self.stream_id << 8 | self.device_index


def _default_stream(device=None):
    return Stream(stream_id=0, device_index=_index_or_current(device), device_type=_CUDA)


def _current_stream(device=None):
    index = _index_or_current(device)
    return Stream(stream_id=library.exchange_stream(index, -1), device_index=index, device_type=_CUDA)


def _set_stream(stream):
    if stream is not None:
        library.exchange_device(stream.device_index)
        library.exchange_stream(stream.device_index, stream.stream_id)


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return -1 if index is None else index


def _index_or_current(device):
    return index if (index := _index(device)) >= 0 else library.exchange_device(-1)


library.held_bytes.restype = library.peak_bytes.restype = ctypes.c_size_t


def pinned_bytes() -> int:
    """What `cudaHostRegister` has pinned, in whole pages."""
    return library.held_bytes(2)


class _Runtime:
    """What `torch.cuda.cudart()` returns. Its functions give CUDA's error code."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        library.pin(ctypes.c_void_p(address), ctypes.c_size_t(-(-size // 4096) * 4096))
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        library.unpin(ctypes.c_void_p(address))
        return 0


def _replace_cuda_functions():
    def constant(value):
        return lambda *_, **__: value

    vars(torch.cuda).update(
        _lazy_init=constant(None),
        # torch.compile puts these two into a dict, and a function from ctypes cannot be hashed.
        _exchange_device=lambda index: library.exchange_device(index),
        _maybe_exchange_device=lambda index: library.exchange_device(index),
        current_device=lambda: library.exchange_device(-1),
        set_device=lambda device: library.exchange_device(_index(device)),
        device_count=constant(2),
        get_device_capability=constant((_PROPERTIES.major, _PROPERTIES.minor)),
        get_device_name=constant(NAME),
        get_device_properties=constant(_PROPERTIES),
        is_available=constant(True),
        is_bf16_supported=constant(True),
        is_current_stream_capturing=constant(False),
        cudart=constant(_Runtime),
        memory_allocated=lambda device=None: library.held_bytes(_index_or_current(device)),
        max_memory_allocated=lambda device=None: library.peak_bytes(_index_or_current(device)),
        reset_peak_memory_stats=lambda device=None: library.reset_peak(_index_or_current(device)),
        synchronize=lambda device=None: library.synchronize(_index(device)),
        # The devices draw from the CPU's generator.
        manual_seed_all=constant(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        make_graphed_callables=cuda_habits.graphed,
        Event=Event,
        Stream=Stream,
        current_stream=_current_stream,
        default_stream=_default_stream,
        set_stream=_set_stream,
    )
    vars(torch.cuda.random).update(get_rng_state=torch.cuda.get_rng_state, set_rng_state=torch.cuda.set_rng_state)
    # peft imports bitsandbytes, which looks this up.
    torch._C._cuda_getCurrentRawStream = lambda device: _current_stream(device).cuda_stream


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
between_devices.install()
