"""Float64 interval arithmetic, which gives each expected value its own tolerance.

Every operation widens its result by what fp32 may lose in it. So the bounds are a few fp32 roundings apart where a
formula is well conditioned, and open up only where it is not, as when a sum cancels.
"""

import numpy as np

RELATIVE = 2.0**-22  # Four fp32 roundings: an engine may order a formula differently.
ABSOLUTE = 2.0**-126  # Below this, fp32 underflows.
# The significant bits, and the exponent of the smallest step.
FORMATS = {"fp32": (24, -149), "fp16": (11, -24), "bf16": (8, -133)}


def spacing(x, number_format):
    """The distance between neighbouring numbers of that format around `x`."""
    bits, smallest = FORMATS[number_format]
    return np.ldexp(1.0, np.maximum(np.frexp(x)[1] - bits, smallest))


def rounded(x, number_format):
    """To nearest, ties to even."""
    step = spacing(x, number_format)
    return np.rint(x / step) * step


class Interval:
    __array_ufunc__ = None  # `array * interval` comes here.

    def __init__(self, low, high=None):
        self.low = low
        self.high = low if high is None else high

    def __repr__(self):
        return f"[{self.low!r}, {self.high!r}]"

    def __neg__(self):
        return Interval(-self.high, -self.low)

    def __abs__(self):
        return Interval(np.maximum(0.0, np.maximum(self.low, -self.high)), np.maximum(-self.low, self.high))

    def __add__(self, other):
        other = interval(other)
        return _widened(self.low + other.low, self.high + other.high)

    def __sub__(self, other):
        return self + -interval(other)

    def __rsub__(self, other):
        return interval(other) - self

    def __mul__(self, other):
        if isinstance(other, float) and other >= 0:
            return _widened(self.low * other, self.high * other)
        other = interval(other)
        ends = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        low = np.minimum(np.minimum(ends[0], ends[1]), np.minimum(ends[2], ends[3]))
        return _widened(low, np.maximum(np.maximum(ends[0], ends[1]), np.maximum(ends[2], ends[3])))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other):
        other = interval(other)
        assert np.all(other.low > 0)
        return self * Interval(1 / other.high, 1 / other.low)

    def __pow__(self, exponent):
        """Of the part that is not negative."""
        return _widened(np.maximum(self.low, 0.0) ** exponent, self.high**exponent)

    def at_least(self, other):
        other = interval(other)
        return Interval(np.maximum(self.low, other.low), np.maximum(self.high, other.high))

    def at_most(self, other):
        return -(-self).at_least(-other)

    def holds(self, x):
        return (self.low <= x) & (x <= self.high)


def interval(x):
    return x if isinstance(x, Interval) else Interval(x)


def around(x, error):
    return Interval(x - error, x + error)


def norm(parts, order=2.0):
    """The norm of all the elements of several intervals."""
    sizes = [abs(part) for part in parts]
    low = np.linalg.norm(np.concatenate([[0.0], *(np.ravel(size.low) for size in sizes)]), order)
    high = np.linalg.norm(np.concatenate([[0.0], *(np.ravel(size.high) for size in sizes)]), order)
    underflow = ABSOLUTE ** (1 / order) if np.isfinite(order) else ABSOLUTE
    return Interval(max(0.0, low * (1 - 8 * RELATIVE) - underflow), high * (1 + 8 * RELATIVE) + underflow)


def _widened(low, high):
    return Interval(low - (np.abs(low) * RELATIVE + ABSOLUTE), high + (np.abs(high) * RELATIVE + ABSOLUTE))
