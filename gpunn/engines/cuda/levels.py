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
from gpunn.engines.cuda.tasks import BUSY_BLOCKS, Task, blocks_for, chained, elementwise, row_pass
from gpunn.engines.trace.fusion import Kernel, fuse
from gpunn.engines.trace.ir import MOVES, Graph, Node, name_of, product_sizes, sums_rows

_BLAS_WORK = 2**27  # multiply-adds over all members; from here, cuBLAS is the faster on an H200
_BLAS_DEPTH = 2**14  # terms; cuBLAS shares a longer sum between blocks, and our kernels do not
_MOST_SLICED_WEIGHTS = 2**18  # in a layer, since each slice reads them all
_LEAST_HEIGHT, _MOST_HEIGHT = 2, 16
_GRADIENT_HEIGHT = 8
_WHOLE_OPERAND = {"matmul": 1, "take": 0}  # of which each row of the result may need any row


@dataclass(frozen=True)
class BlasProduct:
    """It runs before its level's tasks."""

    arrays: tuple[object, ...]  # the keys of the two operands, and of the result
    transposed: tuple[bool, bool]


Level: TypeAlias = list[Task | BlasProduct]
Keys: TypeAlias = Iterable[object]  # of arrays in memory


def slice_height(graph: Graph, rows: int, members: int) -> int | None:
    """How many of a batch's rows each block takes, or None if the layers are too wide for that."""
    for head in (node for node in graph.live() if node.op == "matmul" and not node.detail[0]):
        _, columns, depth = product_sizes(head)
        if columns * depth > _MOST_SLICED_WEIGHTS or _suits_blas(head, members):
            return None
    height = 1 << (blocks_for(rows * members, BUSY_BLOCKS) - 1).bit_length()
    return min(max(height, _LEAST_HEIGHT), _MOST_HEIGHT)


class Levels:
    """Work is added in order, and goes into the first level that it can.

    Work on a batch of `rows` is cut into slices of `height`, if there is one.
    """

    def __init__(self, memory: Layout, rows: int, height: int | None) -> None:
        self._memory, self._rows, self.height = memory, rows, height
        self._sliced: dict[int, list[Task]] = defaultdict(list)
        self._others: dict[int, Level] = defaultdict(list)
        # By an array's key, the first level that can read all of it, and a slice's own rows of it.
        self._whole_at: dict[object, int] = defaultdict(int)
        self._rows_at: dict[object, int] = defaultdict(int)

    def add(self, stages: list[Level], stores: Keys, reads: Keys = ()) -> None:
        level = max((self._whole_at[key] for key in reads), default=0)
        for stage in stages:
            self._others[level] += stage
            level += 1
        for key in stores:
            self._whole_at[key] = self._rows_at[key] = level

    def add_by_rows(self, task: Task, stores: Keys, reads: Keys = (), whole: Keys = ()) -> None:
        """A task of our height. It `reads` only its own rows, except of the arrays in `whole`."""
        if self.height is None:
            self.add([[task]], stores, reads)
            return
        ready = [self._rows_at[key] for key in reads] + [self._whole_at[key] for key in whole]
        self._sliced[level := max(ready, default=0)].append(task)
        for key in stores:
            self._whole_at[key], self._rows_at[key] = level + 1, level

    def add_graph(self, graph: Graph) -> None:
        """The graph's inputs must have their places already."""
        kernels, members = fuse(graph), self._memory.members
        while kernels:
            kernel = kernels.pop(0)
            if self.height and kernel.shape[0] == self._rows and not sums_rows(kernel.head):
                task = self._task(kernel, graph.dtype, self.height)
                whole = _read_whole(kernel, self._rows)
                self.add_by_rows(task, _keys(kernel.stores), _keys(kernel.reads), _keys(whole))
            elif self.height and (row_sums := _row_sums_of(kernel, kernels, members)):
                # Blocks that take whole rows of a gradient can go on to sum them, with no launch.
                kernels.remove(row_sums)
                tasks = [
                    self._task(own, graph.dtype, _GRADIENT_HEIGHT) for own in (kernel, row_sums)
                ]
                stores = _keys(kernel.stores + row_sums.stores)
                self.add([[chained(tasks)]], stores, _keys(kernel.reads + row_sums.reads))
            else:
                stages = stages_of(kernel, self._memory, graph.dtype, None)
                self.add(stages, _keys(kernel.stores), _keys(kernel.reads))

    def in_order(self) -> list[Level]:
        levels: list[Level] = []
        for level in sorted(self._sliced.keys() | self._others.keys()):
            chain = [chained(self._sliced[level])] if self._sliced[level] else []
            levels.append([*chain, *self._others[level]])
        return levels

    def _task(self, kernel: Kernel, dtype: str, height: int) -> Task:
        ((task,),) = stages_of(kernel, self._memory, dtype, height)
        assert isinstance(task, Task)
        return task


def _keys(nodes: list[Node]) -> Keys:
    return list(map(name_of, nodes))


def _read_whole(kernel: Kernel, rows: int) -> list[Node]:
    """The arrays from which one row of its result needs more than the same row."""
    head, whole = kernel.head, [node for node in kernel.reads if node.shape[0] != rows]
    if head and head.op in _WHOLE_OPERAND:
        whole.append(head.args[_WHOLE_OPERAND[head.op]])
    return whole


def _row_sums_of(product: Kernel, later: list[Kernel], members: int) -> Kernel | None:
    """A later kernel that reduces the product's rows, and needs nothing else but variables."""
    if not (product.head and product.head.op == "matmul") or _suits_blas(product.head, members):
        return None
    for kernel in later:
        computed = {node for node in kernel.reads if node.op != "input"}
        reads_it_alone = computed and computed <= set(product.stores)
        if kernel.reductions and kernel.shape == product.shape and reads_it_alone:
            return kernel
    return None


def stages_of(kernel: Kernel, memory: Layout, dtype: str, height: int | None) -> list[Level]:
    """One kernel's work. This places what it stores."""
    memory.place({name_of(node): node.shape for node in kernel.stores})

    def array(node: Node) -> str:
        return memory.pointer(name_of(node))

    statements, head = Statements(kernel, array, dtype), kernel.head
    if kernel.reductions:
        return [[row_pass(kernel, statements, height)]]
    if head is None:
        return [[elementwise(kernel, statements, height=height)]]
    if head.op in MOVES:
        return [[task] for task in move_stages(kernel, head, statements, array, height)]
    if height or not _suits_blas(head, memory.members):
        return [[Product(head, memory.members, height).task(kernel, statements, array)]]
    product = BlasProduct(tuple(map(name_of, (*head.args, kernel.stores[0]))), head.detail)
    load = f"const real {variable(head)} = {array(kernel.stores[0])}[index];"
    return [[product] if kernel.is_bare else [product, elementwise(kernel, statements, load)]]


def _suits_blas(head: Node, members: int) -> bool:
    if head.op != "matmul":
        return False
    rows, columns, depth = product_sizes(head)
    return members * rows * columns * depth >= _BLAS_WORK or depth >= _BLAS_DEPTH
