"""Products that skip the zeros of one operand, and give the same bits as dense ones.

The other operand is packed into a panel that stays in the first-level cache. Each line of the
sparse operand has a mask of its nonzero terms, and adds just those rows of the panel to its sums.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

from gpunn.engines.cpu.builder import ZERO, Function, Index, Range, Target
from gpunn.engines.cpu.layout import CACHE_LINE
from gpunn.engines.cpu.packing import Operand, Window, pack
from gpunn.engines.cpu.products import crew_share
from gpunn.engines.cpu.runtime import prefetch
from gpunn.engines.cpu.values import KernelBody
from gpunn.engines.trace.ir import Node, product_sizes

MASK_BITS = 64
_CHUNK_LINES = 512  # whose sums wait in the second-level cache between panels
_TAIL_ROWS = 4  # interleaved


def operands(product: Node, side: int) -> tuple[Operand, Operand]:
    """The sparse one, which is on this `side` (0 for left, 1 for right), and the packed one."""
    both = Operand.both(product)
    return both[side], both[1 - side]


def panel_width(product: Node, side: int, target: Target) -> int:
    """In vectors. Each has a register of sums, and eight of those keep both multipliers busy."""
    vectors = target.vectors(operands(product, side)[1].lines)
    panels = -(-vectors // (8 if target.processor.vector_bytes == 64 else 12))
    return -(-vectors // panels)


def workspace_size(product: Node, side: int, target: Target) -> int:
    return sum(_workspace_rows(target)) * panel_width(product, side, target) * target.lanes


def _workspace_rows(target: Target) -> list[int]:
    """As wide as a panel: for the masks, a transposed square, the panel, and a chunk's sums."""
    return [target.lanes, target.lanes, MASK_BITS, _CHUNK_LINES]


def write_product(body: KernelBody, product: Node, side: int) -> None:
    target, (_, packed) = body.f.target, operands(product, side)
    body.hoist_scalars()
    width = panel_width(product, side, target)
    panels, rest = divmod(target.vectors(packed.lines), width)
    _Panels(body, product, side, width, 0).write(panels)
    if rest:
        _Panels(body, product, side, rest, panels * width * target.lanes).write(1)


class _Panels:
    """Neighbouring panels of one width, from the packed operand's line `start`."""

    def __init__(self, body: KernelBody, product: Node, side: int, width: int, start: int) -> None:
        self._body, self._f, self._product, target = body, body.f, product, body.f.target
        (self._sparse, self._packed), self._is_left = operands(product, side), side == 0
        self._lanes, self._span, self._start = target.lanes, width * target.lanes, start
        room = target.processor.near_bytes * 3 // 4 // (self._span * target.itemsize)
        self._block_depth = min(MASK_BITS, room - room % target.lanes)
        self._masks, self._square, panel, self._sums = (
            self._f.address("%workspace", (ZERO.plus(rows), self._span))
            for rows in accumulate(_workspace_rows(target)[:-1], initial=0)
        )
        self._panel = Window(panel, 1, self._span)

    def write(self, count: int) -> None:
        f, steps = self._f, (self._lanes, self._span)
        sizes = self._sparse.lines, count * self._span
        with crew_share(self._body, sizes, steps) as (lines, columns):

            def chunk(first: Index) -> None:
                end = f.integer("smin", first.plus(_CHUNK_LINES), lines[1])
                own = f.integer("add", first, 0), end
                f.loop(*columns, self._span, partial(self._whole_depth, own))

            f.loop(*lines, _CHUNK_LINES, chunk)

    def _whole_depth(self, lines: Range, column: Index) -> None:
        depth, step = product_sizes(self._product)[2], self._block_depth
        block = partial(self._one_block, lines, column.plus(self._start))
        last = (depth - 1) // step * step
        self._f.loop(0, last, step, partial(block, step, False))
        block(depth - last, True, ZERO.plus(last))

    def _one_block(
        self, lines: Range, column: Index, depth: int, is_last: bool, term: Index
    ) -> None:
        f = self._f
        pack(f, self._packed.window(self._body, column, term), self._panel, depth)
        required = self._required_terms(depth)
        is_first = f.integer("icmp eq", term, 0)

        def group(first: Index) -> None:
            window = self._sparse.window(self._body, first, term)
            sums = f.address(self._sums, (Index(f.integer("sub", first, lines[0])), self._span))
            self._write_masks(window, depth)
            count = f.integer("smin", f.integer("sub", lines[1], first), self._lanes)
            f.loop(0, count, 1, partial(one_line, window, sums))
            if is_last:
                f.loop(0, self._span, self._lanes, partial(self._finish, sums, first, column))

        def one_line(window: Window, sums: str, line: Index) -> None:
            self._prefetch_next_group(window, line)
            mask = f.load(f.address(self._masks, (line, 1), element="i64"), "i64")
            mask = f.integer("and", f.integer("or", mask, required), _lowest_bits(depth))
            places = [f.address(sums, (line, self._span), (at, 1)) for at in self._offsets]
            vector = f.target.vector()
            so_far = [
                f.get(f"select i1 {is_first}, {vector} zeroinitializer, {vector} {f.load(place)}")
                for place in places
            ]
            totals = _each_bit(f, mask, partial(self._add_term, window, line), so_far)
            for total, place in zip(totals, places):
                f.store(total, place)

        f.loop(*lines, self._lanes, group)

    @property
    def _offsets(self) -> list[Index]:
        return [ZERO.plus(offset) for offset in range(0, self._span, self._lanes)]

    def _required_terms(self, depth: int) -> str:
        """A mask of all terms if the panel has an infinity or NaN, which 0 would not cancel."""
        f, math = self._f, self._body.math

        def times_zero(term: Index, *totals: str) -> list[str]:
            values = (self._panel.load(f, at, term) for at in self._offsets)
            return [math.multiply_add(value, 0, total) for value, total in zip(values, totals)]

        totals = f.loop(0, depth, 1, times_zero, ["zeroinitializer"] * len(self._offsets))
        is_spoiled = f.integer("icmp ne", self._nonzero_lanes(reduce(math.add, totals)), 0)
        return f.get(f"sext i1 {is_spoiled} to i64")

    def _nonzero_lanes(self, vector: str) -> str:
        f, is_nonzero = self._f, self._body.math.compare("une", vector, 0)
        bits = f.get(f"bitcast {f.target.vector('bool')} {is_nonzero} to i{self._lanes}")
        return f.get(f"zext i{self._lanes} {bits} to i64")

    def _write_masks(self, window: Window, depth: int) -> None:
        """For as many lines as there are lanes."""
        f, lanes = self._f, self._lanes

        def of_one_line(line: Index) -> None:
            mask = "0"
            for term in range(0, depth, lanes):
                bits = self._nonzero_lanes(window.load(f, line, ZERO.plus(term)))
                mask = f.integer("or", mask, f.integer("shl", bits, term))
            f.store(mask, f.address(self._masks, (line, 1), element="i64"), "i64")

        if self._sparse.lines_are_rows:
            f.loop(0, lanes, 1, of_one_line)
            return
        # Each lane is a line. A float holds 16 bits exactly, so they are gathered in those.
        kind, math, masks = f"<{lanes} x i64>", self._body.math, "zeroinitializer"

        def shift_in(term: Index, *parts: str) -> list[str]:
            terms = (Index(f.integer("sub", 16 * n + 15, term)) for n in range(len(parts)))
            values = (window.load(f, ZERO, own) for own in terms)
            bits = (math.select(math.compare("une", value, 0), 1, 0) for value in values)
            return [math.multiply_add(part, 2, bit) for part, bit in zip(parts, bits)]

        parts = f.loop(0, 16, 1, shift_in, ["zeroinitializer"] * -(-depth // 16))
        for n, part in enumerate(parts):
            whole = f.get(f"fptosi {f.target.vector()} {part} to {f.target.vector('uint')}")
            wide = f.get(f"zext {f.target.vector('uint')} {whole} to {kind}")
            moved = f.get(f"shl {kind} {wide}, {f.literal([16 * n] * lanes, 'i64')}")
            masks = f.get(f"or {kind} {masks}, {moved}")
        f.store(masks, self._masks, kind)

    def _prefetch_next_group(self, window: Window, line: Index) -> None:
        """Each line fetches its share."""
        f, lanes = self._f, self._lanes
        if self._sparse.lines_are_rows:
            for term in range(0, self._block_depth, CACHE_LINE // f.target.itemsize):
                prefetch(f, window.address(f, line.plus(lanes), ZERO.plus(term)), 2)
        else:
            for term in range(0, self._block_depth, lanes):
                prefetch(f, window.address(f, ZERO.plus(lanes), line.plus(term)), 2)

    def _add_term(self, window: Window, line: Index, term: Index, *sums: str) -> list[str]:
        f = self._f
        factor = f.broadcast(f.address(window.address(f, line, ZERO), (term, window.term_stride)))
        values = (self._panel.load(f, at, term) for at in self._offsets)
        return [self._body.math.multiply_add(factor, *pair) for pair in zip(values, sums)]

    def _finish(self, sums: str, line: Index, column: Index, offset: Index) -> None:
        """Apply the kernel's tail to a square of sums."""
        body, f, lanes = self._body, self._f, self._lanes
        square, stride = f.address(sums, (offset, 1)), self._span
        first_row, first_column = line, Index(f.integer("add", column, offset))
        if not self._is_left:
            first_row, first_column = first_column, first_row
            pack(f, Window(square, stride, 1), Window(self._square, 1, lanes), lanes)
            square, stride = self._square, lanes
        together = min(_TAIL_ROWS, lanes)

        def tail(first: Index) -> None:
            row = Index(f.integer("add", first_row, first))
            places = [(row.plus(i), first_column) for i in range(together)]
            for i, place in enumerate(places):
                body.give(self._product, *place, f.load(f.address(square, (first.plus(i), stride))))
            body.interleave(places, body.kernel.nodes)
            for place in places:
                body.store(body.kernel.stores, *place)

        f.loop(0, lanes, together, tail)


def _lowest_bits(count: int) -> int:
    return -1 if count == MASK_BITS else (1 << count) - 1


def _each_bit(
    f: Function, mask: str, write: Callable[..., list[str]], carried: Sequence[str]
) -> list[str]:
    """Like `f.loop`, over the places of a mask's set bits, of which there may be none."""
    before, top, after, vector = f.block, f.fresh("loop"), f.fresh("after"), f.target.vector()
    with f.scope():
        f.do(f"br i1 {f.integer('icmp ne', mask, 0)}, label %{top}, label %{after}")
        f.enter(top)
        place, (bits, *names) = len(f.lines), [f.fresh() for _ in range(len(carried) + 1)]
        results = write(Index(f.intrinsic("cttz.i64", "i64", ("i64", bits), ("i1", 1))), *names)
        rest = f.integer("and", bits, f.integer("sub", bits, 1))
        f.do(f"br i1 {f.integer('icmp ne', rest, 0)}, label %{top}, label %{after}")
    phis = [f"phi {vector} [{a}, %{before}], [{b}, %{top}]" for a, b in zip(carried, results)]
    f.lines[place:place] = [
        f"{bits} = phi i64 [{mask}, %{before}], [{rest}, %{top}]",
        *(f"{name} = {phi}" for name, phi in zip(names, phis)),
    ]
    f.enter(after)
    return list(map(f.get, phis))
