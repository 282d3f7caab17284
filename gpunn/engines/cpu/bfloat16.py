"""Mixed precision. Two neighbouring terms of a sum are rounded to bfloat16, and share one word."""

from typing import NamedTuple

from gpunn.engines.cpu.builder import Function, Index, Target
from gpunn.engines.cpu.packing import Window
from gpunn.engines.trace.ir import Node, product_sizes

_LEAST_SIZE = 64  # of a product's rows, columns and depth; in a smaller one, rounding costs more
_QUIET_NAN = 0x7FC00000


def is_rounded(node: Node | None, target: Target) -> bool:
    if not (target.is_mixed and node and node.op == "matmul" and node.args[0].kind == "float"):
        return False
    return min(product_sizes(node)) >= _LEAST_SIZE


class Pairs(NamedTuple):
    """Loads like a window that has a word for each two of `source`'s first `depth` terms."""

    source: Window
    depth: int

    @property
    def line_stride(self) -> int:
        return self.source.line_stride

    def load(self, f: Function, line: Index, word: Index) -> str:
        lanes, term = f.target.lanes, Index(f.integer("mul", word, 2))
        if self.line_stride == 1:  # the lanes are lines, and each vector has one term
            apart, steps = 1, [0] * lanes
            words = [place for lane in range(lanes) for place in (lane, lanes + lane)]
        else:
            apart, steps = lanes, list(range(lanes))
            words = list(range(2 * lanes))
        first, second = (self._rounded(f, line, own, steps) for own in (term, term.plus(apart)))
        halves, count = f"<{2 * lanes} x i16>", 2 * lanes
        upper_halves = f.literal([2 * place + 1 for place in words], "i32")
        pairs = f.get(
            f"shufflevector {halves} {first}, {halves} {second}, <{count} x i32> {upper_halves}"
        )
        return f.get(f"bitcast {halves} {pairs} to {f.target.vector()}")

    def _rounded(self, f: Function, line: Index, term: Index, steps: list[int]) -> str:
        """To the nearest, in each number's upper half. `steps` counts on to each lane's term."""
        real, whole, flags = (f.target.vector(kind) for kind in ("float", "uint", "bool"))

        def apply(op: str, a: str, b: str | int) -> str:
            return f.get(f"{op} {whole} {a}, {b if isinstance(b, str) else f.constant(b, 'uint')}")

        value = self.source.load(f, line, term)
        if self.depth % 2:  # the last term's partner is padding, which may hold NaN
            first = f.splat(f.get(f"trunc i64 {f.integer('add', term, 0)} to i32"), "uint")
            is_real = apply("icmp ult", apply("add", first, f.literal(steps, "i32")), self.depth)
            value = f.get(f"select {flags} {is_real}, {real} {value}, {real} zeroinitializer")
        bits = f.get(f"bitcast {real} {value} to {whole}")
        is_odd = apply("and", apply("lshr", bits, 16), 1)  # a tie goes to the even neighbour
        bits = apply("add", apply("add", bits, 0x7FFF), is_odd)
        is_nan, nan = f.get(f"fcmp uno {real} {value}, {value}"), f.constant(_QUIET_NAN, "uint")
        bits = f.get(f"select {flags} {is_nan}, {whole} {nan}, {whole} {bits}")
        return f.get(f"bitcast {whole} {bits} to <{2 * f.target.lanes} x i16>")


def add_products(f: Function, left: str, right: str, total: str) -> str:
    """In each lane, both terms' products are added to a float32."""
    real, whole = f.target.vector(), f.target.vector("uint")
    words = ((whole, f.pure(f"bitcast {real} {own} to {whole}")) for own in (left, right))
    return f.intrinsic("x86.avx512bf16.dpbf16ps.512", real, (real, total), *words)
