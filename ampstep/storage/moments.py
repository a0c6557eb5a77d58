"""Optimizer state of a parameter's shape in any of its formats, in plain torch operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ampstep.compat.inference import outside_inference_mode
from ampstep.compat.torch_internals import local
from ampstep.errors import AmpStepError
from ampstep.storage import formats, pairs
from ampstep.storage.packs import Pack, blocks_in, packs_of
from ampstep.storage.split import in_order_of
from ampstep.tensors.layout import is_dense, is_plain, same_order
from ampstep.tensors.offload import Home, empty_flat, empty_like
from ampstep.tensors.tables import BF16, FP16, FP32, PAIRED_FIRST, PAIRED_SECOND, SIGNED8, UNSIGNED8

if TYPE_CHECKING:
    from ampstep.weights.parameters import Slot

DTYPES = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16, SIGNED8: torch.int8, UNSIGNED8: torch.uint8}
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
PAIR = {"exp_avg": PAIRED_FIRST, "exp_avg_sq": PAIRED_SECOND}
"""The keys of the two moments that may share their codes, and the format that each then has."""
PAIR_NAMES = "moments_codes", "moments_scales"


def dtype_of(kind: int) -> torch.dtype:
    return DTYPES[kind] if kind < PAIRED_FIRST else torch.int8


def state_bits_of(slot: Slot) -> int:
    return 32 if slot.storage is None else slot.storage.state_bits


def names_of(key: str, kind: int) -> tuple[str, ...]:
    """A moment's keys in `optimizer.state`. Codes have a key of their own, so that nobody takes them for values."""
    if kind >= PAIRED_FIRST:
        return PAIR_NAMES
    return (f"{key}_codes", f"{key}_scales") if kind >= SIGNED8 else (key,)


class Moment(NamedTuple):
    """This rank's part of one moment. 8-bit codes are dense, and have a scale per block, in the order of memory."""

    values: Tensor
    scales: Tensor | None = None
    part: int = 0
    """If the codes hold two moments, the format of the one that is meant."""

    @staticmethod
    def empty(like: Tensor, kind: int, home: Home = None) -> Moment:
        scales = empty_flat(blocks_in(like.numel()), torch.int16, like.device, home) if kind >= SIGNED8 else None
        return Moment(empty_like(like, dtype_of(kind), home), scales, kind * (kind >= PAIRED_FIRST))

    @staticmethod
    def find(state: dict[str, Any], key: str) -> Moment | None:
        """The moment under `key`, or `None` if it has no known format. Values under the plain key win over codes."""
        if dict.get(state, key) is None:  # A `CodedState`'s own `get` would decode the moment.
            part = 0 if dict.get(state, f"{key}_codes") is not None else PAIR.get(key, 0)
            codes, scales = (dict.get(state, name) for name in names_of(key, part or SIGNED8))
            return Moment(codes, scales, part) if isinstance(codes, Tensor) and isinstance(scales, Tensor) else None
        values = local(state[key])
        return Moment(values) if is_plain(values) and _KINDS.get(values.dtype, SIGNED8) < SIGNED8 else None

    @property
    def kind(self) -> int:
        return self.part or _KINDS[self.values.dtype]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,) if self.scales is None else (self.values, self.scales)

    @property
    def is_intact(self) -> bool:
        """Whether the scales and the codes have dtypes, shapes and layouts that fit each other."""
        if self.scales is None:
            return True
        expected = torch.int16, (blocks_in(self.values.numel()),), True
        found = self.scales.dtype, self.scales.shape, self.scales.is_contiguous()
        return found == expected and self.values.dtype in (torch.int8, torch.uint8) and is_dense(self.values)

    def check(self, key: str, slot: Slot) -> None:
        """Refuses codes that can no longer be read."""
        if not self.is_intact or (self.scales is not None and self.values.shape != local(slot.parameter).shape):
            raise AmpStepError(
                f"The optimizer's 8-bit {key} for {slot.name} no longer fits its scales or its parameter. Edit compact "
                "state by way of optimizer.state_dict() and load_state_dict(), or let it start anew: del "
                "optimizer.state[parameter]."
            )

    def put(self, state: dict[str, Any], key: str, slot: Slot) -> None:
        """Stores this moment in `state` under `key`, in place of whatever form it had there."""
        if self.scales is None:
            new = {key: slot.distributed(self.values)}
        else:
            new = dict(zip(names_of(key, self.kind), self.tensors, strict=True))
        for replaced in PAIR if self.part else (key,):
            for name in {replaced, *names_of(replaced, SIGNED8)} - new.keys():
                state.pop(name, None)
        state.update(new)
        if all(dict.__contains__(state, each) or dict.__contains__(state, f"{each}_codes") for each in PAIR):
            for name in PAIR_NAMES:
                state.pop(name, None)

    def converted(self, like: Tensor, kind: int, home: Home = None) -> Moment:
        """A copy in the format `kind`, laid out like `like`. It rounds to nearest.

        One moment cannot be paired by itself. For those formats the result is any values, which are to be paired next.
        """
        if kind >= PAIRED_FIRST:
            return self if self.scales is None else self.converted(self.values, BF16, torch.device("cpu"))
        new, source = Moment.empty(like, kind, home), self
        if self.scales is not None and not same_order(self.values, new.values):
            source = self.converted(self.values, BF16)  # bf16 holds every code's value exactly.
        if kind == source.kind or (kind == FP32 and source.scales is None):
            for target, tensor in zip(new.tensors, source.tensors, strict=True):
                target.copy_(tensor.detach())
        else:
            reader = Moments([source._replace(values=in_order_of(new.values, source.values.detach()))])
            for pack in packs_of([new.values], (new if source.values.is_cpu else source).values.device):
                if kind == FP32:
                    Moments([new]).store(pack, reader.load(pack), None)
                else:
                    Moments([new]).store(pack, formats.with_plain_nans(reader.load(pack)), pack.noise(None))
        return new


class CodedState(dict[str, Any]):
    """A parameter's state that has 8-bit moments. Code that asks for one by torch's key finds it, and may edit it.

    The values are then decoded into bf16, which holds them exactly. They replace the codes at the next update.
    """

    def __init__(self, state: dict[str, Any], slot: Slot) -> None:
        super().__init__(state)
        # The slot is a bare copy, so that the optimizer does not keep the step's master alive.
        self._slot = type(slot)(slot.name, slot.parameter, slot.parameter, slot.sharded)

    def __contains__(self, key: object) -> bool:
        names = key, f"{key}_codes", *PAIR_NAMES[: key in PAIR]
        return any(map(super().__contains__, names))

    @outside_inference_mode
    def __missing__(self, key: str) -> Tensor:
        if (moment := Moment.find(self, key)) is None:
            raise KeyError(key)
        moment.check(key, self._slot)
        values = self[key] = self._slot.distributed(moment.converted(moment.values, BF16).values)
        return values

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is a plain dict, which loads without this package.
        return dict, (), None, None, iter(self.items())


def show_values(optimizer: Optimizer, slot: Slot) -> None:
    """Makes the slot's state a `CodedState`, if it has codes."""
    state = optimizer.state.get(slot.parameter)
    if type(state) is dict and any(str(key).endswith("_codes") for key in state):
        optimizer.state[slot.parameter] = CodedState(state, slot)


def decode(codes: Tensor, scales: Tensor, kind: int) -> Tensor:
    """The values of int32 codes, each with its block's scale."""
    if kind >= PAIRED_FIRST:
        return cast(Tensor, pairs.load_pair(codes, scales)[kind - PAIRED_FIRST])
    return cast(Tensor, formats.load_state(codes, scales, kind))


class Moments:
    """One moment of several parameters, all in the same format."""

    def __init__(self, moments: Sequence[Moment]) -> None:
        self.kind = moments[0].kind
        self._stored = [moment.values for moment in moments]
        self._scales = [moment.scales for moment in moments if moment.scales is not None]

    def load(self, pack: Pack) -> Tensor:
        if not self._scales:
            return pack.read(self._stored).float()
        return decode(pack.read_bits(self._stored), pack.read_scales(self._scales), self.kind)

    def store(self, pack: Pack, values: Tensor, noise: Tensor | None) -> None:
        if self.kind == FP32:
            pack.write(self._stored, values)
            return
        scales = None
        if self._scales:
            magnitudes = pack.without_filling(formats.as_bits(values) & formats.MAGNITUDE)
            scales = formats.scale_of(magnitudes.amax(1, keepdim=True))
            pack.write_scales(self._scales, scales)
        pack.write_bits(self._stored, formats.store_state(values, scales, noise, self.kind))
