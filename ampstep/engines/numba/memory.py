"""Loads, stores and 16-bit conversions on raw addresses, for the numba kernels. numba has no float16 on a CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ampstep.engines.tables import BF16, FP16, FP32

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_F32 = ir.FloatType()


def _element(builder: Any, address: Any, index: Any, element_type: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element_type.as_pointer()), [index], inbounds=True)


def _accessors(numba_type: Any, element_type: Any) -> tuple[Any, Any]:
    def load(_: Any, address: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(_element(builder, args[0], args[1], element_type))

        return numba_type(types.int64, types.int64), emit

    def store(_: Any, address: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.store(args[2], _element(builder, args[0], args[1], element_type))
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, numba_type), emit

    return intrinsic(load), intrinsic(store)


load_i64, store_i64 = _accessors(types.int64, _I64)
load_f64, store_f64 = _accessors(types.float64, ir.DoubleType())
load_f32, store_f32 = _accessors(types.float32, _F32)


def _widen(builder: Any, bits: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)


def _narrow(builder: Any, value: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    bits = builder.bitcast(value, _I32)
    # To nearest, ties to even. The carry would turn some NaNs into zeros or infinities.
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), _I32(0x7FC0), rounded), _I16)


def _load(_: Any, address: Any, index: Any, kind: Any) -> Any:
    """Element `index` of an array of a constant kind, as fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if kind.literal_value in (FP16, BF16):
            return _widen(builder, builder.load(_element(builder, args[0], args[1], _I16)), kind.literal_value)
        return builder.load(_element(builder, args[0], args[1], _F32))

    return types.float32(types.int64, types.int64, kind), emit


def _store_rounded(_: Any, address: Any, index: Any, value: Any, kind: Any) -> Any:
    """Rounds into a 16-bit array. Does nothing for other kinds."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if kind.literal_value in (FP16, BF16):
            builder.store(_narrow(builder, args[2], kind.literal_value), _element(builder, args[0], args[1], _I16))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.float32, kind), emit


def _unless_edited(_: Any, master: Any, address: Any, index: Any, kind: Any) -> Any:
    """`master`, or the 16-bit weight if that is not its rounding."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        code = kind.literal_value
        if code not in (FP16, BF16):
            return args[0]
        weight = _widen(builder, builder.load(_element(builder, args[1], args[2], _I16)), code)
        rounded = _widen(builder, _narrow(builder, args[0], code), code)
        return builder.select(builder.fcmp_ordered("==", rounded, weight), args[0], weight)

    return types.float32(types.float32, types.int64, types.int64, kind), emit


def _larger_magnitude(_: Any, peak: Any, value: Any) -> Any:
    """`max(peak, |value|)` on fp32 bit patterns: an integer maximum vectorises, a floating-point one does not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        magnitude = builder.and_(builder.bitcast(args[1], _I32), _I32(0x7FFFFFFF))
        return builder.select(builder.icmp_signed(">", magnitude, args[0]), magnitude, args[0])

    return types.int32(types.int32, types.float32), emit


def _from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], _F32)

    return types.float32(types.int32), emit


def _claim(_: Any, address: Any) -> Any:
    """Returns the counter at `address` and adds 1 to it, atomically."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), _I64(1), "monotonic")

    return types.int64(types.int64), emit


load = intrinsic(prefer_literal=True)(_load)
store_rounded = intrinsic(prefer_literal=True)(_store_rounded)
unless_edited = intrinsic(prefer_literal=True)(_unless_edited)
larger_magnitude = intrinsic(_larger_magnitude)
from_bits = intrinsic(_from_bits)
claim = intrinsic(_claim)

ITEM_BYTES = {FP32: 4, FP16: 2, BF16: 2}
