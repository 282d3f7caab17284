"""Mixed precision. An operand's values at k and k + 1 are rounded to bfloat16, and share a lane."""

from typing import NamedTuple

from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.packing import Window
from gpunn.engines.trace.ir import Node, is_dense_product, product_sizes

_LEAST_SIZE = 64  # with fewer rows, columns or terms, rounding costs more than it saves
_QUIET_NAN = 0x7FC00000
_JUST_UNDER_HALF = 0x7FFF  # of the last place that bfloat16 keeps


def is_rounded(node: Node | None, target: Target) -> bool:
    """Whether a node is a product that rounds its operands to bfloat16."""
    return target.is_mixed and is_dense_product(node) and min(product_sizes(node)) >= _LEAST_SIZE


class Pairs(NamedTuple):
    """A view of a window with `depth` values along k, whose k counts rounded pairs of them."""

    source: Window
    depth: int

    @property
    def outer_stride(self) -> int:
        return self.source.outer_stride

    def load(self, f: Function, outer: Index, pair: Index) -> str:
        lanes = f.target.lanes
        k = Index(f.integer("mul", pair, 2))
        # Two vectors are loaded, and `order` lists their lanes as they go into the result.
        if self.outer_stride == 1:  # each vector has one k, so the two are interleaved
            second_k = k.plus(1)
            k_offsets = [0] * lanes
            order = [place for lane in range(lanes) for place in (lane, lanes + lane)]
        else:  # the vectors run along k, so one follows the other
            second_k = k.plus(lanes)
            k_offsets = list(range(lanes))
            order = list(range(2 * lanes))
        first = self._rounded(f, outer, k, k_offsets)
        second = self._rounded(f, outer, second_k, k_offsets)
        halves = f"<{2 * lanes} x i16>"
        upper_halves = f.literal([2 * place + 1 for place in order], "i32")
        pairs = f.assign(
            f"shufflevector {halves} {first}, {halves} {second}, <{2 * lanes} x i32> {upper_halves}"
        )
        return f.assign(f"bitcast {halves} {pairs} to {f.target.vector()}")

    def _rounded(self, f: Function, outer: Index, k: Index, k_offsets: list[int]) -> str:
        """Load a vector, and leave the nearest bfloat16 in the upper half of each lane.

        `k_offsets` says how far beyond k each lane lies.
        """
        floats = f.target.vector("float")
        integers = f.target.vector("uint")
        flags = f.target.vector("bool")

        def apply(op: str, a: str, b: str | int) -> str:
            b = b if isinstance(b, str) else f.constant(b, "uint")
            return f.assign(f"{op} {integers} {a}, {b}")

        value = self.source.load(f, outer, k)
        if self.depth % 2:  # the last value's partner is padding, which may hold NaN
            first_k = f.splat(f.assign(f"trunc i64 {f.as_integer(k)} to i32"), "uint")
            lane_k = apply("add", first_k, f.literal(k_offsets, "i32"))
            is_data = apply("icmp ult", lane_k, self.depth)
            value = f.assign(
                f"select {flags} {is_data}, {floats} {value}, {floats} zeroinitializer"
            )
        bits = f.assign(f"bitcast {floats} {value} to {integers}")
        is_odd = apply("and", apply("lshr", bits, 16), 1)  # a tie goes to the even neighbour
        bits = apply("add", apply("add", bits, _JUST_UNDER_HALF), is_odd)
        is_nan = f.assign(f"fcmp uno {floats} {value}, {value}")  # a carry could turn NaN into 0
        nan = f.constant(_QUIET_NAN, "uint")
        bits = f.assign(f"select {flags} {is_nan}, {integers} {nan}, {integers} {bits}")
        return f.assign(f"bitcast {integers} {bits} to <{2 * f.target.lanes} x i16>")


def add_products(f: Function, left: str, right: str, total: str) -> str:
    """In each lane, add the dot product of two pairs to a float32."""
    floats = f.target.vector()
    integers = f.target.vector("uint")
    left = f.pure(f"bitcast {floats} {left} to {integers}")
    right = f.pure(f"bitcast {floats} {right} to {integers}")
    arguments = (floats, total), (integers, left), (integers, right)
    return f.intrinsic("x86.avx512bf16.dpbf16ps.512", floats, *arguments)
