# mypy: allow-untyped-decorators
"""Compiling rules and the compact formats with triton."""

import triton
import triton.language as tl

from ampstep.engines.rules.binding import Compiler
from ampstep.storage import formats, pairs


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("div.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], tl.float32, True, 1)


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("sqrt.rn.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return _divide(tl.full(x.shape, 1, tl.float32), x)


@triton.jit
def _plain_reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def _plain_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def _plain_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base))


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, 0)


@triton.jit
def _where(condition: tl.tensor, if_true: tl.tensor, if_false: tl.tensor) -> tl.tensor:
    return tl.where(condition, if_true, if_false)


@triton.jit
def _as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _as_value(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _at_least(number: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.maximum(number, bound)


@triton.jit
def _at_most(number: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(number, bound)


IS_INTERPRETED = not isinstance(_where, triton.JITFunction)
"""With TRITON_INTERPRET=1, Triton runs the kernels' source with numpy and compiles nothing."""

# triton also looks up the names in annotations, and its interpreter wants to find `tl`.
_NAMES = {"tl": tl, "Number": tl.tensor, "bool": tl.constexpr}
_OPERATIONS = {"power": _power, "relu": _relu, "where": _where, **_NAMES}
# The plain quotient and root are exact in fp64 and in the interpreter, but only approximate in a GPU's fp32. Triton's
# own exact ones flush subnormals before its release 3.6, so the update names the instructions itself.
PLAIN = Compiler(triton.jit, _OPERATIONS | {"divide": _plain_divide, "sqrt": _plain_sqrt})
IN_FP32 = PLAIN if IS_INTERPRETED else Compiler(triton.jit, _OPERATIONS | {"divide": _divide, "sqrt": _sqrt})

_CONSTANTS = {
    name: tl.constexpr(value) for name, value in (vars(formats) | vars(pairs)).items() if type(value) in (int, float)
}
_EXACT = {
    "reciprocal": _plain_reciprocal if IS_INTERPRETED else _reciprocal,
    "divide": _plain_divide if IS_INTERPRETED else _divide,
    "sqrt": _plain_sqrt if IS_INTERPRETED else _sqrt,
}
_FOR_FORMATS = {"as_bits": _as_bits, "as_value": _as_value, "at_least": _at_least, "at_most": _at_most, "where": _where}
_FOR_FORMATS |= {"Constant": tl.constexpr, **_NAMES, **_CONSTANTS, **_EXACT}
FORMATS = formats.bound(triton.jit, _FOR_FORMATS) | pairs.bound(triton.jit, _FOR_FORMATS)
