"""Products and column sums, as tasks. A long sum may be split into parts between blocks."""

from collections.abc import Callable
from dataclasses import dataclass

from gpunn.engines.cuda.expressions import variable
from gpunn.engines.cuda.tasks import THREADS, WARP, Task, blocks_for
from gpunn.engines.trace.ir import Node, product_sizes

_BUSY_BLOCKS = 96  # about enough to occupy a large GPU
_PART_DEPTH = 512  # a shorter part would not repay the launch that adds the parts up
_DEEPEST_SLAB = 64  # as in library.cuh
_THIN = 8  # with fewer rows, columns or terms, a tile would have little to reuse


@dataclass(frozen=True)
class Tail:
    """What becomes of each sum: statements, and then which variable goes to which array."""

    code: str
    stores: list[tuple[str, str]]


class Sum:
    """How one head is shared out. With `in_one_block`, it needs no shared memory of its own."""

    def __init__(self, head: Node, members: int, itemsize: int, *, in_one_block: bool) -> None:
        self._head, (self.rows, self.columns) = head, head.shape
        is_product = head.op == "matmul"
        self.depth = product_sizes(head)[2] if is_product else head.args[0].shape[0]
        most_parts = 1 if in_one_block else max(1, self.depth // _PART_DEPTH)
        busy = 1 if in_one_block else blocks_for(_BUSY_BLOCKS, members)
        self._reach = self._group = 0
        if is_product and not in_one_block and min(*head.shape, self.depth) >= _THIN:
            self._reach = self._choose_reach(blocks_for(busy, most_parts), itemsize)
            self._blocks = self._tiles(self._reach)
        else:
            lanes = min(WARP, self.depth // 4, busy * THREADS // (self.rows * self.columns))
            self._group = 1 << max(0, lanes.bit_length() - 1)
            self._blocks = blocks_for(self.rows * self.columns * self._group)
        parts = min(most_parts, blocks_for(busy, self._blocks))
        self._part_depth = blocks_for(self.depth, parts * _DEEPEST_SLAB) * _DEEPEST_SLAB
        self.parts = blocks_for(self.depth, self._part_depth)

    def task(self, array: Callable[[Node], str], tail: Tail) -> Task:
        """`tail` sees the number of its `part`."""
        span = f"part = 0, first = 0, last = {self.depth}, own_block = block"
        if self.parts > 1:
            span = (
                f"part = block / {self._blocks}, first = part * {self._part_depth}, "
                f"last = min(first + {self._part_depth}, {self.depth}), "
                f"own_block = block % {self._blocks}"
            )
        write = self._tile if self._reach else self._dots
        code = write([array(operand) for operand in self._head.args], tail)
        shared = self._reach and 2 * (_DEEPEST_SLAB // self._reach) * (16 * self._reach + 4)
        return Task(self._blocks * self.parts, f"const int {span};{code}", shared)

    def _tiles(self, reach: int) -> int:
        return blocks_for(self.rows, 16 * reach) * blocks_for(self.columns, 16 * reach)

    def _choose_reach(self, least_tiles: int, itemsize: int) -> int:
        """Larger tiles reuse more of what they load, but only pay while there are enough."""
        for reach in (8, 4, 2) if itemsize == 4 else (4, 2):  # or registers would run out
            if min(self.rows, self.columns) > 8 * reach and self._tiles(reach) >= least_tiles:
                return reach
        return 1

    def _tile(self, operands: list[str], tail: Tail) -> str:
        reach, rows, columns = self._reach, self.rows, self.columns
        pack, across = min(reach, 4), blocks_for(columns, 16 * reach)
        form = ", ".join(str(int(n)) for n in (rows, columns, self.depth, *self._head.detail))
        column = f"min(column1 + j, {columns - 1})" if columns % pack else "column1 + j"
        packs = {f"pack{index}": store for index, store in enumerate(tail.stores)}
        fills = "\n".join(f"{name}.at[j] = {value};" for name, (value, _) in packs.items())
        stores = "\n".join(
            f"store<{columns}>({to}, row, column1, {name});" for name, (_, to) in packs.items()
        )
        return f"""
            Tile<{reach}> tile;
            const int row0 = own_block / {across} * tile.SIDE;
            const int column0 = own_block % {across} * tile.SIDE;
            tile.multiply<{form}>({", ".join(operands)}, row0, column0, first, last, shared);
            #pragma unroll 1
            for (int i = 0; i < {reach}; ++i, tile.drop_first_row()) {{
                const int row = row0 + tile.place(thread / 16, i);
                #pragma unroll
                for (int j0 = 0; j0 < {reach}; j0 += {pack}) {{
                    const int column1 = column0 + tile.place(thread % 16, j0);
                    if (row >= {rows} || column1 >= {columns}) continue;
                    Pack<{pack}> {", ".join(packs)};
                    #pragma unroll
                    for (int j = 0; j < {pack}; ++j) {{
                        const int column = {column};
                        const real {variable(self._head)} = tile.sums[0][j0 + j];
                        {tail.code}
                        {fills}
                    }}
                    {stores}
                }}
            }}"""

    def _dots(self, operands: list[str], tail: Tail) -> str:
        """A group of a warp's lanes takes each sum. Neighbouring lanes take neighbouring sums."""
        size, width, total = self.rows * self.columns, WARP // self._group, variable(self._head)
        stores = "\n".join(f"{to}[index] = {value};" for value, to in tail.stores)
        return f"""
            const int lane = thread % {WARP} / {width};
            const size_t warp = (size_t)own_block * {THREADS // WARP} + thread / {WARP};
            const size_t index = warp * {width} + thread % {width};
            const int row = index / {self.columns}, column = index % {self.columns};
            real {total} = 0;
            if (index < {size}) {{
                #pragma unroll 4
                for (int k = first + lane; k < last; k += {self._group})
                    {total} += {self._term(operands)};
            }}
            for (int gap = {WARP // 2}; gap >= {width}; gap /= 2)
                {total} += __shfl_xor_sync(0xffffffffu, {total}, gap);
            if (lane == 0 && index < {size}) {{
                {tail.code}
                {stores}
            }}"""

    def _term(self, operands: list[str]) -> str:
        if self._head.op == "column_sum":
            return f"{operands[0]}[(size_t)k * {self.columns} + column]"
        turns_left, turns_right = self._head.detail
        # Each column starts at its own depth, or a warp's reads would share a memory bank.
        k = f"((k + column) % {self.depth})" if turns_right and self.depth % 2 == 0 else "k"
        left = f"{k} * {self.rows} + row" if turns_left else f"row * {self.depth} + {k}"
        right = f"column * {self.depth} + {k}" if turns_right else f"{k} * {self.columns} + column"
        return f"{operands[0]}[(size_t){left}] * {operands[1]}[(size_t){right}]"
