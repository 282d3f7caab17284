"""The value of an elementwise node, for one vector of columns in one row."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module, Range
from gpunn.engines.cpu.layout import row_stride
from gpunn.engines.cpu.vector_math import VectorMath
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import COMPARISONS, ROW_REDUCTIONS, SCALAR, Node

INTERLEAVED = 6  # this many vectors are computed side by side, to hide their latencies

_FLOAT_TESTS = {"less": "olt", "less_equal": "ole", "equal": "oeq", "not_equal": "une"}
_BUILTINS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "pow": "pow"}
_INTEGER_OPS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "lshr",
    "less": "icmp ult",
    "less_equal": "icmp ule",
    "equal": "icmp eq",
    "not_equal": "icmp ne",
}


class KernelBody:
    """A function with a pointer parameter for each of `buffers`, in which a kernel is written.

    With `accumulates`, it adds to its outputs when its `%again` parameter is true. The kernel's
    work is split into `parts`, one for each thread, and the `%part` parameter says which to do.
    """

    def __init__(
        self, module: Module, kernel: Kernel, *, accumulates: bool = False, parts: int = 1
    ) -> None:
        self.kernel = kernel
        self.accumulates = accumulates
        self.parts = parts
        self.buffers = kernel.buffers
        self.pointers = {node: f"%p{index}" for index, node in enumerate(self.buffers)}
        self.f = Function(module, *(f"ptr {name}" for name in self.pointers.values()))
        self.math = VectorMath(self.f)
        # How `value` gets one of the kernel's loads. An update replaces it, to add up the shards.
        self.read: Callable[[Node, Index, Index], str] = self.load
        self._values: dict[tuple[Node, Index, Index], str] = {}

    def part_range(self, stop: int, step: int) -> AbstractContextManager[Range]:
        """Give the bounds of this part's share of range(0, stop, step)."""
        return self.f.share(stop, step, "%part", self.parts)

    def loop_over_part(self, stop: int, step: int, write: Callable[[Index], None]) -> None:
        with self.part_range(stop, step) as (first, last):
            self.f.loop(first, last, step, write)

    def address(self, node: Node, row: Index, column: Index) -> str:
        stride = row_stride(node.shape[1], self.f.target)
        return self.f.address(self.pointers[node], (row, stride), (column, 1))

    def load(self, node: Node, row: Index, column: Index) -> str:
        address = self.address(node, row, column)
        return self.f.broadcast(address, node.kind) if node.shape[1] == 1 else self.f.load(address)

    def hoist_scalars(self) -> None:
        """Compute now, outside the loops to come, the values that are the same everywhere."""
        ready = {node for node in self.kernel.loads if node.shape == SCALAR}
        for node in self.kernel.nodes:
            if node.shape == SCALAR and node.op not in ROW_REDUCTIONS and ready >= set(node.args):
                ready.add(node)
        for node in sorted(ready, key=lambda node: node.number):
            self.value(node, ZERO, ZERO)

    def set_value(self, node: Node, row: Index, column: Index, value: str) -> None:
        self._values[_key(node, row, column)] = value

    def value(self, node: Node, row: Index, column: Index) -> str:
        key = _key(node, row, column)
        if key not in self._values:
            self._values[key] = self.read(*key) if node in self.kernel.loads else self.compute(*key)
        return self._values[key]

    def interleave(self, places: Sequence[tuple[Index, Index]], nodes: Iterable[Node]) -> None:
        """Compute each node at every place before the next, to overlap their long latencies."""
        for node in nodes:
            for place in places:
                self.value(node, *place)

    def store(self, nodes: list[Node], row: Index, column: Index) -> None:
        # Every load comes before any store, since a store may overwrite one of the inputs.
        values = [self.value(node, row, column) for node in nodes]
        for node, value in zip(nodes, values):
            address = self.address(node, row, column)
            if self.accumulates and node.op == "output":
                value = self.accumulated(value, self.f.load(address))
            self.f.store(value, address)

    def store_result(self, row: Index, column: Index, value: str) -> None:
        """Given one vector of the head's value, compute the epilogue and store its results."""
        self.store_results([(row, column)], [value])

    def store_results(
        self, places: Sequence[tuple[Index, Index]], values: Iterable[str], interleave: bool = False
    ) -> None:
        """Like `store_result`, for several vectors at once."""
        assert self.kernel.head
        for place, value in zip(places, values):
            self.set_value(self.kernel.head, *place, value)
        if interleave:
            self.interleave(places, self.kernel.nodes)
        for place in places:
            self.store(self.kernel.stores, *place)

    def accumulated(self, value: str, earlier: str) -> str:
        total = self.math.add(earlier, value)
        return self.f.select("%again", self.f.target.vector(), total, value)

    def compute(self, node: Node, row: Index, column: Index) -> str:
        f = self.f
        vector = f.target.vector(node.kind)
        args = [self.value(arg, row, column) for arg in node.args]
        match node.op:
            case "constant":
                return f.constant(node.detail, node.kind)
            case "output":
                return args[0]
            case "column_number":
                first = f.pure(f"trunc i64 {f.as_integer(column)} to i32")
                lane_numbers = f.literal(range(f.target.lanes), "i32")
                return f.pure(f"add {vector} {f.splat(first, 'uint')}, {lane_numbers}")
            case "cast" if node.args[0].kind == "uint":
                return f.pure(f"uitofp {f.target.vector('uint')} {args[0]} to {vector}")
            case "cast":  # from bool
                return self._where(
                    node, args[0], f.constant(1, node.kind), f.constant(0, node.kind)
                )
            case "where":
                return self._where(node, *args)
        if node.args[0].kind == "float":
            return self._compute_float(node, args)
        operands = f.target.vector(node.args[0].kind)
        return f.pure(f"{_INTEGER_OPS[node.op]} {operands} {args[0]}, {args[1]}")

    def _where(self, node: Node, condition: str, if_true: str, if_false: str) -> str:
        mask = self.f.target.vector("bool")
        vector = self.f.target.vector(node.kind)
        return self.f.pure(f"select {mask} {condition}, {vector} {if_true}, {vector} {if_false}")

    def _compute_float(self, node: Node, args: list[str]) -> str:
        if node.op in COMPARISONS:
            return self.math.compare(_FLOAT_TESTS[node.op], *args)
        if node.op in _BUILTINS:
            return self.math.builtin(_BUILTINS[node.op], *args)
        if node.op in ("maximum", "minimum"):
            return self._maximum_or_minimum(node, args)
        result: str = getattr(self.math, node.op)(*args)
        return result

    def _maximum_or_minimum(self, node: Node, args: list[str]) -> str:
        """The instruction keeps a NaN in x only, so a bound that is not constant needs a test."""
        x, bound = reversed(args) if node.args[0].op == "constant" else args
        clamp = self.math.at_least if node.op == "maximum" else self.math.at_most
        clamped = clamp(x, bound)
        if any(arg.op == "constant" for arg in node.args):
            return clamped
        return self.math.select(self.math.compare("uno", bound, bound), bound, clamped)


def _key(node: Node, row: Index, column: Index) -> tuple[Node, Index, Index]:
    """A node has one value all along an axis on which it is broadcast."""
    return node, row if node.shape[0] > 1 else ZERO, column if node.shape[1] > 1 else ZERO
