"""Fused kernels as tasks, in levels that each need only what earlier levels store.

Rows never affect each other. So where the layers are narrow, one block takes a slice of rows
through feedforward, the loss and backprop, all in one level.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.memory import Layout
from gpunn.engines.cuda.moves import move_stages
from gpunn.engines.cuda.products import Product
from gpunn.engines.cuda.tasks import BUSY_BLOCKS, Task, chained, elementwise, row_pass
from gpunn.engines.integers import ceil_div, next_power_of_two
from gpunn.engines.trace.fusion import Kernel, fuse
from gpunn.engines.trace.ir import (
    MOVES,
    Graph,
    Node,
    name_of,
    product_sizes,
    sums_rows,
    transposes_left,
)

_BLAS_WORK = 2**27  # multiply-adds over all members; from here, cuBLAS is the faster on an H200
_BLAS_DEPTH = 2**14  # terms; cuBLAS shares a longer sum between blocks, and our kernels do not
_MOST_SLICED_WEIGHTS = 2**18  # in a product's right operand, all of which each slice must read
_LEAST_HEIGHT = 2  # a slice's rows share each load of that operand
_MOST_HEIGHT = 16  # a taller slice would make its block's chain of tasks too long
_ROW_SUM_HEIGHT = 8  # each block takes this many rows of a product whose rows it then reduces
_WHOLE_OPERAND = {"matmul": 1, "take": 0}  # a row of the result may need any row of this operand


@dataclass(frozen=True)
class BlasProduct:
    """A product for cuBLAS. It runs before the tasks of its level."""

    arrays: tuple[object, ...]  # the keys of the two operands, and of the result
    transposed: tuple[bool, bool]


Level: TypeAlias = list[Task | BlasProduct]
Keys: TypeAlias = Iterable[object]  # of arrays in memory


def slice_height(graph: Graph, rows: int, members: int) -> int | None:
    """Choose how many of a batch's rows each block takes, or None if a product is too large."""
    for node in graph.live():
        if node.op == "matmul" and not transposes_left(node):
            _, columns, depth = product_sizes(node)
            if columns * depth > _MOST_SLICED_WEIGHTS or _suits_blas(node, members):
                return None
    height = next_power_of_two(ceil_div(rows * members, BUSY_BLOCKS))
    return min(max(height, _LEAST_HEIGHT), _MOST_HEIGHT)


class Levels:
    """Work is added in order, and goes into the first level that it can.

    Work on a batch of `rows` is cut into slices of `height`, if there is one.
    """

    def __init__(self, memory: Layout, rows: int, height: int | None) -> None:
        self._memory = memory
        self._rows = rows
        self.height = height
        self._sliced: dict[int, list[Task]] = defaultdict(list)  # these form a chain in each level
        self._others: dict[int, Level] = defaultdict(list)
        # For each array, the first level in which any block can read all of it.
        self._whole_at: dict[object, int] = defaultdict(int)
        # The first level in which a block can read the rows of its own slice.
        self._rows_at: dict[object, int] = defaultdict(int)

    def add(self, stages: list[Level], stores: Keys, reads: Keys = ()) -> None:
        """Add work that may read any row. Each of its stages takes a level."""
        level = max((self._whole_at[key] for key in reads), default=0)
        for stage in stages:
            self._others[level] += stage
            level += 1
        for key in stores:
            self._whole_at[key] = self._rows_at[key] = level

    def add_by_rows(self, task: Task, stores: Keys, reads: Keys = (), whole: Keys = ()) -> None:
        """Add a task whose blocks read only their own slices, except of the arrays in `whole`."""
        if self.height is None:
            self.add([[task]], stores, reads)
            return
        ready = [self._rows_at[key] for key in reads] + [self._whole_at[key] for key in whole]
        level = max(ready, default=0)
        self._sliced[level].append(task)
        for key in stores:
            self._rows_at[key] = level
            self._whole_at[key] = level + 1

    def add_graph(self, graph: Graph) -> None:
        """Add a graph's kernels. Its inputs must have their places in memory already."""
        kernels = fuse(graph)
        members = self._memory.members
        while kernels:
            kernel = kernels.pop(0)
            if self.height and kernel.shape[0] == self._rows and not sums_rows(kernel.head):
                task = self._task(kernel, graph.dtype, self.height)
                whole = _read_whole(kernel, self._rows)
                self.add_by_rows(task, _keys(kernel.stores), _keys(kernel.reads), _keys(whole))
            elif self.height and (row_sums := _row_sums_of(kernel, kernels, members)):
                kernels.remove(row_sums)
                self._add_with_row_sums(kernel, row_sums, graph.dtype)
            else:
                stages = stages_of(kernel, self._memory, graph.dtype, None)
                self.add(stages, _keys(kernel.stores), _keys(kernel.reads))

    def in_order(self) -> list[Level]:
        levels: list[Level] = []
        for level in sorted(self._sliced.keys() | self._others.keys()):
            chain = [chained(self._sliced[level])] if self._sliced[level] else []
            levels.append([*chain, *self._others[level]])
        return levels

    def _add_with_row_sums(self, product: Kernel, row_sums: Kernel, dtype: str) -> None:
        """Blocks that compute whole rows of a product go on to reduce them, to save a launch."""
        tasks = [self._task(kernel, dtype, _ROW_SUM_HEIGHT) for kernel in (product, row_sums)]
        stores = _keys(product.stores + row_sums.stores)
        self.add([[chained(tasks)]], stores, _keys(product.reads + row_sums.reads))

    def _task(self, kernel: Kernel, dtype: str, height: int) -> Task:
        ((task,),) = stages_of(kernel, self._memory, dtype, height)
        assert isinstance(task, Task)
        return task


def _keys(nodes: list[Node]) -> Keys:
    return list(map(name_of, nodes))


def _read_whole(kernel: Kernel, rows: int) -> list[Node]:
    """List the arrays from which a row of the kernel's result needs more than that same row."""
    head = kernel.head
    whole = [node for node in kernel.reads if node.shape[0] != rows]
    if head and head.op in _WHOLE_OPERAND:
        whole.append(head.args[_WHOLE_OPERAND[head.op]])
    return whole


def _row_sums_of(product: Kernel, later: list[Kernel], members: int) -> Kernel | None:
    """Find a later kernel that reduces the product's rows, and needs nothing else but variables."""
    if not (product.head and product.head.op == "matmul") or _suits_blas(product.head, members):
        return None
    for kernel in later:
        computed = {node for node in kernel.reads if node.op != "input"}
        reads_it_alone = computed and computed <= set(product.stores)
        if kernel.reductions and kernel.shape == product.shape and reads_it_alone:
            return kernel
    return None


def stages_of(kernel: Kernel, memory: Layout, dtype: str, height: int | None) -> list[Level]:
    """Turn a kernel into stages that run one after another, and place the arrays that it stores."""
    memory.place({name_of(node): node.shape for node in kernel.stores})

    def array(node: Node) -> str:
        return memory.pointer(name_of(node))

    statements = Statements(kernel, array, dtype)
    head = kernel.head
    if kernel.reductions:
        return [[row_pass(kernel, statements, height)]]
    if head is None:
        return [[elementwise(kernel, statements, height=height)]]
    if head.op in MOVES:
        return [[task] for task in move_stages(kernel, head, statements, array, height)]
    if height or not _suits_blas(head, memory.members):
        return [[Product(head, memory.members, height).task(kernel, statements, array)]]
    result = kernel.stores[0]
    product = BlasProduct(tuple(_keys([*head.args, result])), transposed=head.detail)
    if not kernel.has_epilogue:
        return [[product]]
    load = f"const real {variable(head)} = {array(result)}[index];"
    return [[product, elementwise(kernel, statements, load)]]


def _suits_blas(head: Node, members: int) -> bool:
    if head.op != "matmul":
        return False
    rows, columns, depth = product_sizes(head)
    return members * rows * columns * depth >= _BLAS_WORK or depth >= _BLAS_DEPTH
