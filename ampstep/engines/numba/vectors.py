"""Values whose operators emit LLVM instructions, so that plain Python functions can write a kernel's inner loop."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()


def _arithmetic(for_integers: str, for_floats: str = "") -> Callable[["Vector", object], "Vector"]:
    def emit(self: "Vector", other: object) -> "Vector":
        return self.then(for_floats if self.is_float else for_integers, self.value, self.like(other).value)

    return emit


def _comparison(condition: str) -> Callable[["Vector", object], "Vector"]:
    def emit(self: "Vector", other: object) -> "Vector":
        kind = "icmp_signed" if not self.is_float else "fcmp_unordered" if condition == "!=" else "fcmp_ordered"
        return self.then(kind, condition, self.value, self.like(other).value)

    return emit


class Vector:
    """The result of an LLVM instruction: some lanes of one type. Floats are strict IEEE, and integers wrap."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.lanes: int = value.type.count
        self.is_float = not isinstance(value.type.element, ir.IntType)

    @staticmethod
    def filled(builder: Any, scalar: Any, lanes: int) -> "Vector":
        one = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return Vector(builder, builder.shuffle_vector(one, one, ir.VectorType(I32, lanes)([0] * lanes)))

    def like(self, number: object) -> "Vector":
        """`number` in each lane of a vector of this type. A `Vector` is returned as it is."""
        if isinstance(number, Vector):
            return number
        return Vector(self.builder, self.value.type([self.value.type.element(number)] * self.lanes))

    def then(self, instruction: str, *arguments: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(*arguments))

    def cast(self, instruction: str, element_type: Any) -> "Vector":
        return self.then(instruction, self.value, ir.VectorType(element_type, self.lanes))

    def call(self, intrinsic: str, *others: object) -> "Vector":
        """Calls an LLVM intrinsic that takes and returns this vector's type."""
        arguments = [self.value, *(self.like(other).value for other in others)]
        return Vector(self.builder, self._call(intrinsic, self.value.type, arguments))

    def first(self) -> Any:
        """The scalar in lane 0."""
        return self.builder.extract_element(self.value, I32(0))

    def largest(self) -> "Vector":
        """A vector that has the largest of this one's integers in every lane."""
        scalar = self._call("vector.reduce.smax", self.value.type.element, [self.value])
        return Vector.filled(self.builder, scalar, self.lanes)

    def _call(self, intrinsic: str, result_type: Any, arguments: list[Any]) -> Any:
        name, module = f"llvm.{intrinsic}.v{self.lanes}{'f32' if self.is_float else 'i32'}", self.builder.module
        signature = ir.FunctionType(result_type, [each.type for each in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)

    __add__, __sub__ = _arithmetic("add", "fadd"), _arithmetic("sub", "fsub")
    __mul__, __truediv__ = _arithmetic("mul", "fmul"), _arithmetic("sdiv", "fdiv")
    __and__, __or__, __xor__, __lshift__, __rshift__ = map(_arithmetic, ("and_", "or_", "xor", "shl", "ashr"))
    __lt__, __gt__ = _comparison("<"), _comparison(">")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]


def where(condition: Vector, if_true: object, if_false: object) -> Vector:
    model = if_true if isinstance(if_true, Vector) else if_false
    assert isinstance(model, Vector)
    return condition.then("select", condition.value, model.like(if_true).value, model.like(if_false).value)


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "as_bits": lambda x: x.cast("bitcast", I32),
    "as_value": lambda x: x.cast("bitcast", F32),
    "at_least": lambda x, bound: x.call("smax", bound),
    "at_most": lambda x, bound: x.call("smin", bound),
    "divide": lambda x, y: x / y,
    "reciprocal": lambda x: x.like(1.0) / x,
    "relu": lambda x: where(x > 0, x, 0),
    "sqrt": lambda x: x.call("sqrt"),
    "where": where,
}
"""The operations that the rules' `update` and the compact formats call, for `Vector`s."""


class Array:
    """Memory from an address on, which need not be aligned."""

    def __init__(self, builder: Any, address: Any, element_type: Any) -> None:
        self._builder, self._type = builder, element_type
        self._start = builder.inttoptr(address, element_type.as_pointer()) if address.type == I64 else address

    @staticmethod
    def on_stack(builder: Any, element_type: Any, size: int) -> "Array":
        room = cgutils.alloca_once(builder, element_type, size=size)
        room.align = 64
        return Array(builder, room, element_type)

    def _at(self, index: Any, lanes: int) -> Any:
        element = self._builder.gep(self._start, [index], inbounds=True)
        return self._builder.bitcast(element, ir.VectorType(self._type, lanes).as_pointer())

    def load(self, index: Any, lanes: int) -> Vector:
        """Loads `lanes` elements from `index` on. Narrow integers are widened to int32."""
        loaded = Vector(self._builder, self._builder.load(self._at(index, lanes), align=1))
        return loaded.cast("sext", I32) if self._type in (I8, I16) else loaded

    def store(self, index: Any, values: Vector) -> None:
        values = values.cast("trunc", self._type) if self._type in (I8, I16) else values
        assert values.value.type.element == self._type  # Newer LLVM has no types on pointers, and would store anything.
        self._builder.store(values.value, self._at(index, values.lanes), align=1)

    def prefetch(self, index: Any) -> None:
        """Asks for an element ahead of time. It may lie beyond the array."""
        address = self._builder.bitcast(self._builder.gep(self._start, [index]), I8.as_pointer())
        signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.prefetch.p0")
        self._builder.call(function, [address, I32(0), I32(3), I32(1)])  # The flags mean: read, all caches, data.


class Variable:
    """A `Vector` that a loop or a branch changes."""

    def __init__(self, first: Vector) -> None:
        self._builder, self._room = first.builder, cgutils.alloca_once(first.builder, first.value.type)
        self.set(first)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._room))

    def set(self, new: Vector) -> None:
        self._builder.store(new.value, self._room)
