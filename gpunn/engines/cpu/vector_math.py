"""Arithmetic on float vectors. LLVM would call libm lane by lane, so functions are spelled out.

Nothing here is fast-math: NaN goes in and comes out.
"""

import math
from typing import NamedTuple

from gpunn.engines.cpu.builder import Function

_LN2_HIGH = 0.693359375  # log 2 to few bits, so that its whole multiples are exact
_LN2_LOW = -2.1219444005469058277e-4  # the rest of log 2
_TANH_SATURATES = 40  # once 2x is this large, tanh x rounds to 1 even in float64


class _Format(NamedTuple):
    """A float type, and what the series below need in order to be accurate in it."""

    fraction_bits: int
    exponent_bias: int
    exp_terms: int
    log_terms: int
    trig_terms: int
    largest_angle: float  # a larger one goes to libm
    # These add up to π/2. All but the last have so few bits that their products with a number of
    # quarter turns are exact, up to the largest angle.
    half_pi: tuple[float, ...]


_FLOAT32 = _Format(
    fraction_bits=23,
    exponent_bias=127,
    exp_terms=7,
    log_terms=5,
    trig_terms=5,
    largest_angle=2.0**13,
    half_pi=(1.5703125, 4.8351287841796875e-4, 3.1385570764541626e-7, 6.077100628276710381e-11),
)
_FLOAT64 = _Format(
    fraction_bits=52,
    exponent_bias=1023,
    exp_terms=13,
    log_terms=11,
    trig_terms=9,
    largest_angle=2.0**20,
    half_pi=(1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21),
)


class VectorMath:
    """Each method takes and returns names of vectors; Python numbers become constants."""

    def __init__(self, function: Function) -> None:
        target = function.target
        self._f = function
        self._type = target.vector()
        self._width = 8 * target.itemsize
        self._integers = f"<{target.lanes} x i{self._width}>"
        self._format = _FLOAT32 if target.itemsize == 4 else _FLOAT64
        self._sines_and_cosines: dict[str, tuple[str, str]] = {}

    def add(self, a: str | float, b: str | float) -> str:
        return self._binary("fadd contract", a, b)

    def subtract(self, a: str | float, b: str | float) -> str:
        return self._binary("fsub contract", a, b)

    def multiply(self, a: str | float, b: str | float) -> str:
        return self._binary("fmul contract", a, b)

    def divide(self, a: str | float, b: str | float) -> str:
        return self._binary("fdiv", a, b)

    def multiply_add(self, a: str | float, b: str | float, c: str | float) -> str:
        return self.builtin("fmuladd", a, b, c)

    def negative(self, x: str) -> str:
        return self._f.pure(f"fneg {self._type} {x}")

    def compare(self, predicate: str, a: str | float, b: str | float) -> str:
        return self._binary(f"fcmp {predicate}", a, b)

    def select(self, condition: str, a: str | float, b: str | float) -> str:
        mask = self._f.target.vector("bool")
        a = self._name(a)
        b = self._name(b)
        return self._f.pure(f"select {mask} {condition}, {self._type} {a}, {self._type} {b}")

    def at_least(self, x: str, floor: str | float) -> str:
        """Return the maximum, in one instruction. It keeps a NaN in `x`, but not one in `floor`."""
        return self.select(self.compare("olt", x, floor), floor, x)

    def at_most(self, x: str, ceiling: str | float) -> str:
        return self.select(self.compare("ogt", x, ceiling), ceiling, x)

    def builtin(self, name: str, *operands: str | float) -> str:
        name = f"{name}.v{self._f.target.lanes}f{self._width}"
        return self._f.intrinsic(name, self._type, *((self._type, self._name(x)) for x in operands))

    def exp(self, x: str) -> str:
        power, rest = self._split_exp(x)
        return self.multiply(power, self.add(rest, 1))

    def expm1(self, x: str) -> str:
        power, rest = self._split_exp(x)
        finite = self.multiply_add(power, rest, self.subtract(power, 1))
        return self.select(self.compare("oeq", power, math.inf), math.inf, finite)

    def tanh(self, x: str) -> str:
        grown = self.expm1(self.at_most(self.add(x, x), _TANH_SATURATES))
        return self.divide(grown, self.add(grown, 2))

    def log(self, x: str) -> str:
        # x = m 2^n with m between √½ and √2, and log m = 2 artanh((m - 1) / (m + 1)).
        bits = self._as_integers(self.multiply(x, math.sqrt(2)))
        exponent = self._integer("lshr", bits, self._format.fraction_bits)
        n = self._integer("sub", exponent, self._format.exponent_bias)
        shift = self._integer("shl", n, self._format.fraction_bits)
        m = self._as_floats(self._f.pure(f"sub {self._integers} {self._as_integers(x)}, {shift}"))
        s = self.divide(self.subtract(m, 1), self.add(m, 1))
        series = [2 / (2 * k + 1) for k in range(self._format.log_terms)]
        log_m = self.multiply(s, self._polynomial(self.multiply(s, s), series))
        n_as_float = self._f.pure(f"sitofp {self._integers} {n} to {self._type}")
        result = self.multiply_add(n_as_float, math.log(2), log_m)
        result = self.select(self.compare("oeq", x, 0), -math.inf, result)
        result = self.select(self.compare("oeq", x, math.inf), math.inf, result)
        return self.select(self.compare("ult", x, 0), math.nan, result)

    def log1p(self, x: str) -> str:
        u = self.add(x, 1)
        lost = self.divide(self.subtract(x, self.subtract(u, 1)), u)  # what rounding u dropped
        return self.add(self.log(u), self.select(self.compare("ord", lost, 0), lost, 0))

    def sin(self, x: str) -> str:
        return self._sine_and_cosine(x)[0]

    def cos(self, x: str) -> str:
        return self._sine_and_cosine(x)[1]

    def _sine_and_cosine(self, x: str) -> tuple[str, str]:
        """Compute both, since each is the other's derivative and they share nearly all the work."""
        if x in self._sines_and_cosines:
            return self._sines_and_cosines[x]
        # x = n π/2 + r. Adding this rounds to a whole number, and leaves n in the low bits.
        rounder = 1.5 * 2**self._format.fraction_bits
        rounded = self.multiply_add(x, 2 / math.pi, rounder)
        n = self.subtract(rounded, rounder)
        r = x
        for part in self._format.half_pi:
            r = self.multiply_add(n, -part, r)
        square = self.multiply(r, r)
        terms = range(self._format.trig_terms)
        odd = [(-1) ** k / math.factorial(2 * k + 1) for k in terms]
        even = [(-1) ** k / math.factorial(2 * k) for k in terms]
        sine = self.multiply_add(self.multiply(r, square), self._polynomial(square, odd[1:]), r)
        cosine = self._polynomial(square, even)

        quarters = self._as_integers(rounded)
        is_odd = self._integer("icmp ne", self._integer("and", quarters, 1), 0)
        sin_x = self._signed(self.select(is_odd, cosine, sine), quarters)
        cos_x = self._signed(self.select(is_odd, sine, cosine), self._integer("add", quarters, 1))
        both = self._unless_large(x, "sin", sin_x), self._unless_large(x, "cos", cos_x)
        self._sines_and_cosines[x] = both
        return both

    def _signed(self, x: str, quarters: str) -> str:
        """Negate x where a number of quarter turns ends in the second half of a turn."""
        sign = self._integer("shl", self._integer("lshr", quarters, 1), self._width - 1)
        return self._as_floats(self._f.pure(f"xor {self._integers} {self._as_integers(x)}, {sign}"))

    def _unless_large(self, x: str, name: str, quick: str) -> str:
        """Replace `quick` by libm's value where x is too large. Otherwise libm is not called."""
        f = self._f
        vector = self._type
        lanes = f.target.lanes
        builtin = f"@llvm.{name}.v{lanes}f{self._width}"
        f.module.declarations[f"libm_{name}"] = (
            f"declare {vector} {builtin}({vector})\n"
            f"define internal {vector} @libm_{name}({vector} %x) noinline cold nounwind {{\n"
            f"%y = call {vector} {builtin}({vector} %x)\nret {vector} %y\n}}"
        )
        is_large = self.compare("ogt", self.builtin("fabs", x), self._format.largest_angle)
        bits = f.pure(f"bitcast {f.target.vector('bool')} {is_large} to i{lanes}")
        has_large = f.pure(f"icmp ne i{lanes} {bits}, 0")
        before = f.block
        with f.when(has_large):
            slow = self.select(
                is_large, f.assign(f"call {vector} @libm_{name}({vector} {x})"), quick
            )
            inside = f.block
        return f.assign(f"phi {vector} [{quick}, %{before}], [{slow}, %{inside}]")

    def _split_exp(self, x: str) -> tuple[str, str]:
        """Return 2^n and e^r - 1, where x = n log 2 + r."""
        x = self.at_least(x, -self._format.exponent_bias * math.log(2))  # 2^n is then 0
        x = self.at_most(x, (self._format.exponent_bias + 1) * math.log(2))  # and here, infinity
        # Adding this rounds to a whole number, and leaves n's biased exponent in the low bits.
        rounder = 1.5 * 2**self._format.fraction_bits + self._format.exponent_bias
        rounded = self.multiply_add(x, 1 / math.log(2), rounder)
        n = self.subtract(rounded, rounder)
        r = self.multiply_add(n, -_LN2_LOW, self.multiply_add(n, -_LN2_HIGH, x))
        series = [1 / math.factorial(k + 1) for k in range(self._format.exp_terms)]
        power = self._integer("shl", self._as_integers(rounded), self._format.fraction_bits)
        return self._as_floats(power), self.multiply(r, self._polynomial(r, series))

    def _polynomial(self, x: str, coefficients: list[float]) -> str:
        total = self._name(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def _name(self, x: str | float) -> str:
        return x if isinstance(x, str) else self._f.constant(x)

    def _binary(self, instruction: str, a: str | float, b: str | float) -> str:
        return self._f.pure(f"{instruction} {self._type} {self._name(a)}, {self._name(b)}")

    def _integer(self, instruction: str, x: str, number: int) -> str:
        constant = self._f.literal([number] * self._f.target.lanes, f"i{self._width}")
        return self._f.pure(f"{instruction} {self._integers} {x}, {constant}")

    def _as_integers(self, x: str) -> str:
        return self._f.pure(f"bitcast {self._type} {x} to {self._integers}")

    def _as_floats(self, x: str) -> str:
        return self._f.pure(f"bitcast {self._integers} {x} to {self._type}")
