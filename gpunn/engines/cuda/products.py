"""Products and column sums, as tasks.

A block takes a tile of the result. Each thread takes a cell of up to 4 by 4 of the tile's sums, and
a part of their terms. It reads its operands through the cache, with no barrier on the way. The
parts then meet in shared memory, where they are added in order.
"""

import math
from collections.abc import Callable

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.tasks import SHARED_BYTES, THREADS, Task, blocks_for
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, product_sizes

_CELL = 4  # columns, and at most rows
_TILES = (64, 64), (32, 64), (32, 32), (16, 32), (16, 16), (8, 16), (8, 8)
_LEAST_TILES = 128
_WIDEST_TILE = 256
_LEAST_TERMS = 4  # in a part
_MOST_SHARED = SHARED_BYTES // 8  # elements, even of float64
_PACKS_IN_BANKS = 8  # shared memory serves so many threads' packs at once, if their banks differ


class Product:
    """How one head is shared out. With a `height`, each block takes so many whole rows."""

    def __init__(self, head: Node, members: int, height: int | None) -> None:
        self._head, (self._rows, self._columns) = head, head.shape
        is_product = head.op == "matmul"
        self._depth = product_sizes(head)[2] if is_product else head.args[0].shape[0]
        turns: tuple[bool, bool] = head.detail if is_product else (True, False)
        self._turns_left, self._turns_right = turns
        reads_along_rows = self._turns_right or not self._turns_left
        self._step = math.gcd(self._depth, _CELL) if reads_along_rows else 1

        self._height = height and min(height, self._rows)
        rows, columns = (self._height, _WIDEST_TILE) if self._height else self._tile(members)
        rows, columns = min(rows, self._rows), min(columns, self._columns)
        self._across = blocks_for(columns, _CELL)  # cells
        most_parts = max(1, self._depth // _LEAST_TERMS)
        # A product that is too small to occupy every thread ends sooner in smaller cells.
        for self._cell_rows in _CELL, 2, 1:
            down = blocks_for(rows, self._cell_rows)
            if self._cell_rows < 2 * rows and 2 * self._across * down * most_parts > THREADS:
                break
        self._down = min(down, THREADS // self._across)
        self._cells = self._across * self._down
        self._parts = min(THREADS // self._cells, most_parts)
        while self._parts * self._stride > _MOST_SHARED:
            self._parts //= 2

    def task(self, kernel: Kernel, statements: Statements, array: Callable[[Node], str]) -> Task:
        tile_rows, tile_columns = self._down * self._cell_rows, self._across * _CELL
        across = blocks_for(self._columns, tile_columns)
        code = f"""
            const int row0 = first + tile / {across} * {tile_rows};
            const int column0 = tile % {across} * {tile_columns};
            {self._multiply(array)}
            __syncthreads();
            {self._add_up(statements.store(kernel.stores, [self._head]))}"""
        shared = self._parts * self._stride
        if not self._height:
            blocks = across * blocks_for(self._rows, tile_rows)
            return Task(
                blocks, f"const int tile = block, first = 0, end = {self._rows};{code}", shared
            )
        tiles = across * blocks_for(self._height, tile_rows)
        code = f"""
            const int first = block * {self._height};
            const int end = min(first + {self._height}, {self._rows});
            #pragma unroll 1
            for (int tile = 0; tile < {tiles}; ++tile) {{
                {code}
                __syncthreads();
            }}"""
        return Task(blocks_for(self._rows, self._height), code, shared)

    def _tile(self, members: int) -> tuple[int, int]:
        """Larger tiles reuse more of what they load, but only pay while there are enough."""
        for rows, columns in _TILES:
            tiles = blocks_for(self._rows, rows) * blocks_for(self._columns, columns)
            if members * tiles >= _LEAST_TILES:
                break
        return rows, columns

    @property
    def _stride(self) -> int:
        """From one part to the next, padded so that neighbouring threads store to other banks."""
        packs = self._cell_rows * self._cells
        wanted = blocks_for(_PACKS_IN_BANKS, self._parts) if self._turns_right else self._cells
        return _CELL * (packs + (wanted - packs) % _PACKS_IN_BANKS)

    def _multiply(self, array: Callable[[Node], str]) -> str:
        """Neighbouring threads read neighbouring addresses of the right operand."""
        cells, parts = self._cells, self._parts
        place = f"cell = thread % {cells}, part = thread / {cells}"
        if self._turns_right:
            place = f"cell = thread / {parts}, part = thread % {parts}"

        def operand(node: Node, is_down: bool, reach: int, first: str, end: object) -> str:
            kind = "DownColumns" if is_down else "AlongRows"
            return f"{kind}<{node.shape[1]}, {reach}, {self._step}>({array(node)}, {first}, {end})"

        *lefts, right = self._head.args
        left = "Ones()"
        if lefts:
            left = operand(lefts[0], self._turns_left, self._cell_rows, "row", "end")
        return f"""
            if (thread < {cells * parts}) {{
                const int {place};
                const int row = row0 + cell / {self._across} * {self._cell_rows};
                const int column = column0 + cell % {self._across} * {_CELL};
                PartialSums<{self._cell_rows}, {self._depth}, {self._step}, {parts}>(
                    {left},
                    {operand(right, not self._turns_right, _CELL, "column", self._columns)},
                    part
                ).store(shared + part * {self._stride} + cell * {_CELL}, {cells});
            }}"""

    def _add_up(self, tail: str) -> str:
        """Each sum of the tile, in the order that it has in shared memory."""
        cells, total = self._cells, variable(self._head)
        return f"""
            #pragma unroll 1
            for (unsigned at = thread; at < {self._cell_rows * cells * _CELL}; at += THREADS) {{
                const int cell = at / {_CELL} % {cells};
                const int cell_row = row0 + cell / {self._across} * {self._cell_rows};
                const int row = cell_row + at / {cells * _CELL};
                const int column = column0 + cell % {self._across} * {_CELL} + at % {_CELL};
                if (row >= end || column >= {self._columns}) continue;
                real {total} = shared[at];
                #pragma unroll 16
                for (int part = 1; part < {self._parts}; ++part)
                    {total} += shared[part * {self._stride} + at];
                {tail}
            }}"""
