# mypy: allow-untyped-decorators
"""Loads and stores on raw addresses, for the numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ampstep.engines.numba.vectors import F32, I64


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


load_i64, _ = _accessors(types.int64, I64)
load_f64, store_f64 = _accessors(types.float64, ir.DoubleType())
load_f32, store_f32 = _accessors(types.float32, F32)


@intrinsic
def from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], F32)

    return types.float32(types.int32), emit


@intrinsic
def claim(_: Any, address: Any) -> Any:
    """Returns the counter at `address` and adds 1 to it, atomically."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(types.int64), emit
