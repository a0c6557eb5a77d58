"""Loads and stores on raw addresses, for the numba kernels. numba has no float16 on a CPU."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ampstep.tensors.tables import BF16, FP16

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


load_i64, _ = _accessors(types.int64, _I64)
load_f64, store_f64 = _accessors(types.float64, ir.DoubleType())
load_f32, store_f32 = _accessors(types.float32, _F32)


def _widen(builder: Any, bits: Any, kind: int) -> Any:
    if kind == FP16:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)


def _load(_: Any, address: Any, index: Any, kind: Any) -> Any:
    """Element `index` of an array of a constant kind, as fp32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if kind.literal_value in (FP16, BF16):
            return _widen(builder, builder.load(_element(builder, args[0], args[1], _I16)), kind.literal_value)
        return builder.load(_element(builder, args[0], args[1], _F32))

    return types.float32(types.int64, types.int64, kind), emit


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
larger_magnitude = intrinsic(_larger_magnitude)
from_bits = intrinsic(_from_bits)
claim = intrinsic(_claim)
