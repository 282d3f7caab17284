"""Products and column sums, as tasks.

A block takes a tile of the result. Each thread takes a cell of up to 4 by 4 of the tile's sums, and
a part of their terms. It reads its operands through the cache, with no barrier on the way. The
parts then meet in shared memory, where they are added in order.
"""

import math
from collections.abc import Callable

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.tasks import SHARED_BYTES, THREADS, Task
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, product_sizes

_CELL = 4  # a cell has this many columns, and up to this many rows
_TILES = (64, 64), (32, 64), (32, 32), (16, 32), (16, 16), (8, 16), (8, 8)
_LEAST_TILES = 128  # about one for each of a large GPU's multiprocessors
_WIDEST_TILE = 256  # in a slice of rows; a wider result is taken in several tiles
_LEAST_TERMS = 4  # a part with fewer would cost more to add up than to compute
_MOST_SHARED = SHARED_BYTES // 8  # this many elements fit, even in float64
_PACKS_IN_BANKS = 8  # shared memory serves this many threads' packs at once, if their banks differ


class Product:
    """How a product or a column sum is shared out between blocks and threads.

    With a `height`, each block takes that many whole rows, one tile after another.
    """

    def __init__(self, head: Node, members: int, height: int | None) -> None:
        self._head = head
        self._rows, self._columns = head.shape
        if head.op == "matmul":
            self._depth = product_sizes(head).depth
            self._left_transposed, self._right_transposed = head.detail
        else:  # a column sum is ones.T @ operand
            self._depth = head.args[0].shape[0]
            self._left_transposed, self._right_transposed = True, False
        # A thread takes `_step` terms at a time, if an operand can load them in one instruction.
        reads_along_rows = self._right_transposed or not self._left_transposed
        self._step = math.gcd(self._depth, _CELL) if reads_along_rows else 1

        self._height = min(height, self._rows) if height else None
        tile_rows, tile_columns = self._choose_tile(members)
        most_parts = max(1, self._depth // _LEAST_TERMS)
        self._cells_across = ceil_div(tile_columns, _CELL)
        self._cell_rows = self._choose_cell_rows(tile_rows, most_parts)
        self._cells_down = min(ceil_div(tile_rows, self._cell_rows), THREADS // self._cells_across)
        self._cells = self._cells_across * self._cells_down
        self._parts = min(THREADS // self._cells, most_parts)
        while self._parts * self._stride > _MOST_SHARED:
            self._parts //= 2

    def task(self, kernel: Kernel, statements: Statements, array: Callable[[Node], str]) -> Task:
        tile_rows = self._cells_down * self._cell_rows
        tile_columns = self._cells_across * _CELL
        across = ceil_div(self._columns, tile_columns)
        code = f"""
            const int row0 = first + tile / {across} * {tile_rows};
            const int column0 = tile % {across} * {tile_columns};
            {self._multiply(array)}
            __syncthreads();
            {self._add_up(statements.store(kernel.stores, [self._head]))}"""
        shared = self._parts * self._stride
        if not self._height:
            blocks = across * ceil_div(self._rows, tile_rows)
            return Task(
                blocks, f"const int tile = block, first = 0, end = {self._rows};{code}", shared
            )
        tiles = across * ceil_div(self._height, tile_rows)
        code = f"""
            const int first = block * {self._height};
            const int end = min(first + {self._height}, {self._rows});
            #pragma unroll 1
            for (int tile = 0; tile < {tiles}; ++tile) {{
                {code}
                __syncthreads();
            }}"""
        return Task(ceil_div(self._rows, self._height), code, shared)

    def _choose_tile(self, members: int) -> tuple[int, int]:
        """Take the largest tile of which there are enough, since it reuses the most loads."""
        if self._height:
            return self._height, min(_WIDEST_TILE, self._columns)
        for rows, columns in _TILES:
            tiles = ceil_div(self._rows, rows) * ceil_div(self._columns, columns)
            if members * tiles >= _LEAST_TILES:
                break
        return min(rows, self._rows), min(columns, self._columns)

    def _choose_cell_rows(self, tile_rows: int, most_parts: int) -> int:
        """Take the tallest cell that is mostly real rows, and that keeps most threads busy."""
        for cell_rows in _CELL, 2:
            busy_threads = self._cells_across * ceil_div(tile_rows, cell_rows) * most_parts
            if 2 * tile_rows > cell_rows and 2 * busy_threads > THREADS:
                return cell_rows
        return 1

    @property
    def _stride(self) -> int:
        """The elements from one part's sums to the next's, padded against bank conflicts."""
        packs = self._cell_rows * self._cells
        if self._right_transposed:  # neighbouring threads have neighbouring parts
            wanted_remainder = ceil_div(_PACKS_IN_BANKS, self._parts)
        else:  # they have neighbouring cells
            wanted_remainder = self._cells
        padding = (wanted_remainder - packs) % _PACKS_IN_BANKS
        return _CELL * (packs + padding)

    def _multiply(self, array: Callable[[Node], str]) -> str:
        """Write the code in which each thread sums its part, and stores it in shared memory."""
        cells = self._cells
        parts = self._parts
        # Neighbouring threads should read neighbouring addresses of the right operand.
        if self._right_transposed:
            place = f"cell = thread / {parts}, part = thread % {parts}"
        else:
            place = f"cell = thread % {cells}, part = thread / {cells}"

        def operand(node: Node, is_down: bool, reach: int, first: str, end: object) -> str:
            kind = "DownColumns" if is_down else "AlongRows"
            return f"{kind}<{node.shape[1]}, {reach}, {self._step}>({array(node)}, {first}, {end})"

        args = self._head.args
        left = "Ones()"
        if self._head.op == "matmul":
            left = operand(args[0], self._left_transposed, self._cell_rows, "row", "end")
        right = operand(args[-1], not self._right_transposed, _CELL, "column", self._columns)
        return f"""
            if (thread < {cells * parts}) {{
                const int {place};
                const int row = row0 + cell / {self._cells_across} * {self._cell_rows};
                const int column = column0 + cell % {self._cells_across} * {_CELL};
                PartialSums<{self._cell_rows}, {self._depth}, {self._step}, {parts}>(
                    {left},
                    {right},
                    part
                ).store(shared + part * {self._stride} + cell * {_CELL}, {cells});
            }}"""

    def _add_up(self, epilogue: str) -> str:
        """Write the code that adds up each sum's parts. Sums go in their order in shared memory."""
        cells = self._cells
        total = variable(self._head)
        return f"""
            #pragma unroll 1
            for (unsigned at = thread; at < {self._cell_rows * cells * _CELL}; at += THREADS) {{
                const int cell = at / {_CELL} % {cells};
                const int cell_row = row0 + cell / {self._cells_across} * {self._cell_rows};
                const int row = cell_row + at / {cells * _CELL};
                const int column = column0 + cell % {self._cells_across} * {_CELL} + at % {_CELL};
                if (row >= end || column >= {self._columns}) continue;
                real {total} = shared[at];
                #pragma unroll 16
                for (int part = 1; part < {self._parts}; ++part)
                    {total} += shared[part * {self._stride} + at];
                {epilogue}
            }}"""
