"""The loop that widens or narrows compact masters and moments, in vectors, as those of `inner_loops.py`."""

from typing import Any

from numba.core import cgutils

from ampstep.engines.numba.elements import ELEMENTS, FORMATS, as_bits, column_operation, in_blocks, noise_at
from ampstep.engines.numba.vectors import F32, I8, I16, I32, I64, Array, Variable, Vector, where
from ampstep.storage import formats
from ampstep.storage.conversions import ConversionVariant
from ampstep.storage.formats import BLOCK
from ampstep.tensors.tables import BF16


def conversion_loop(variant: ConversionVariant) -> Any:
    """An operation `(address of the stored tensor, of its extra, of the fp32 one, key, first element, count)`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chunk = _Chunk(builder, variant, *args[:4])
        in_blocks(builder, args[4], args[5], chunk.narrow if variant.narrows else chunk.widen)
        return context.get_dummy_value()

    return column_operation(emit)


class _Chunk:
    def __init__(self, builder: Any, variant: ConversionVariant, stored: Any, extra: Any, wide: Any, key: Any) -> None:
        self._builder, self._kind, self._bits, self._key = builder, variant.kind, variant.master_bits, key
        self._stored, self._wide = Array(builder, stored, ELEMENTS[variant.kind]), Array(builder, wide, F32)
        self._extra = Array(builder, extra, I8 if variant.master_bits == 24 else I16)

    def widen(self, start: Any, count: Any, lanes: int) -> None:
        builder, scale = self._builder, None
        if self._kind != BF16:
            scale = Vector.filled(builder, self._extra.load(builder.sdiv(start, I64(BLOCK)), 1).first(), lanes)
        with self._loop(start, count, lanes) as (index, _):
            stored = self._stored.load(index, lanes)
            if self._bits:
                low = self._extra.load(index, lanes) if self._bits > 16 else None
                self._wide.store(index, FORMATS["load_master"](stored, low, self._bits))
            else:
                self._wide.store(index, FORMATS["load_state"](stored, scale, self._kind))

    def narrow(self, start: Any, count: Any, lanes: int) -> None:
        builder, scale = self._builder, None
        if self._kind != BF16:
            largest = Variable(Vector.filled(builder, I32(0), lanes))
            with self._loop(start, count, lanes) as (index, _):
                largest.set(largest.get().call("smax", as_bits(self._wide_values(index, lanes)) & formats.MAGNITUDE))
            scale = FORMATS["scale_of"](largest.get().largest())
            self._extra.store(builder.sdiv(start, I64(BLOCK)), Vector.filled(builder, scale.first(), 1))
        with self._loop(start, count, lanes) as (index, _):
            values, noise = self._wide_values(index, lanes), noise_at(builder, self._key, index, lanes)
            if self._bits:
                weight, low = FORMATS["store_master"](values, noise, self._bits)
                self._stored.store(index, weight)
                if self._bits > 16:
                    self._extra.store(index, low)
            else:
                self._stored.store(index, FORMATS["store_state"](values, scale, noise, self._kind))

    def _wide_values(self, index: Any, lanes: int) -> Vector:
        """The fp32 values, with plain NaNs."""
        values = self._wide.load(index, lanes)
        return where(values == values, values, float("nan"))

    def _loop(self, start: Any, count: Any, lanes: int) -> Any:
        return cgutils.for_range_slice(self._builder, start, self._builder.add(start, count), I64(lanes))
