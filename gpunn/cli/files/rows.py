"""The rows under the header, as blocks of text in which each has a cell for each column.

pandas pads a short row without a word and knows no line numbers. So a file is first shown to be
regular, which is quick; any other is written out again, row by row.
"""

import csv
import io
import itertools
import re
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from gpunn.backend.device import Host
from gpunn.cli.files.content import line_blocks
from gpunn.cli.files.irregular import RowFinder
from gpunn.cli.files.layout import Layout, records
from gpunn.cli.files.request import Wanted
from gpunn.engines.threads import default_threads
from gpunn.errors import InputError
from gpunn.tables.spelling import fold

_SAMPLE_CELLS = 25_000  # about this many decide the columns' types
_SAMPLE_ROWS = 100, 600  # fewest and most
_BLOCK_BYTES = 2**23, 2**25  # fewest and most
_COLUMN_BYTES = 20_000  # in a block, or the work for each column would show
_TOTALS = {"total", "totals", "sum", "grand total", "subtotal"}
_QUOTE, _NEWLINE = b'"\n'


@dataclass(frozen=True)
class Rows:
    blocks: list[tuple[memoryview, Host]]  # text, and the line of the file that each row was on
    separator: str
    sample: list[list[str]]  # rows from all over the file, which may be sorted; the last is last
    skipped: int  # records that are no rows

    @property
    def lines(self) -> Host:
        return np.concatenate([lines for _, lines in self.blocks])


def thread_pool() -> ThreadPoolExecutor:
    """For work on blocks. Each thread holds a block's cells, so there are few."""
    return ThreadPoolExecutor(min(4, default_threads()))


def find_rows(name: str, content: bytes, layout: Layout, asked: Wanted) -> Rows:
    width = len(layout.header)
    wanted = int(np.clip(_SAMPLE_CELLS // width, *_SAMPLE_ROWS))
    size = int(np.clip(_COLUMN_BYTES * width, *_BLOCK_BYTES))
    rows = _as_they_are(content, layout, wanted, size)
    rows = rows or _rewritten(RowFinder(name, layout, asked), content, wanted, size)
    if not rows.blocks:
        line = layout.header_record.line
        raise InputError(f"{name} has no rows under its header on line {line}.")
    *others, last = rows.sample
    label = next((fold(cell) for cell in last if cell.strip()), "").rstrip(":")
    if label in _TOTALS and len(others) > 1 and not any(label in map(fold, r) for r in others):
        raise InputError(f"Line {rows.lines[-1]} of {name} looks like a row of totals. Delete it.")
    return rows


def _as_they_are(content: bytes, layout: Layout, wanted: int, size: int) -> Rows | None:
    """None unless every line under the header is a whole row."""
    separator, first = layout.separator.encode(), layout.header_record.end
    text = io.BytesIO(content)
    header = [b"", *(text.readline() for _ in range(first))][-1]
    for _ in range(layout.last_header_line - first):
        text.readline()
    start = text.tell()
    if len(separator) > 1 or separator == b" " or re.search(rb"[-=]{3}", text.readline()):
        return None
    blocks = [memoryview(content)[block] for block in line_blocks(content, start, size)]
    with thread_pool() as pool:
        width = len(layout.header)
        counts = list(pool.map(lambda b: _count_rows(b, separator[0], width, header), blocks))
    if not (counts and all(counts)):
        return None

    ends = np.linspace(start, len(content) - 1, wanted, dtype=np.int64).tolist()
    starts = sorted({content.rfind(b"\n", 0, end) + 1 for end in ends})
    some = b"".join(content[at : content.index(b"\n", at) + 1] for at in starts)
    some = content[start:] if sum(counts) <= wanted else some
    sample = [record.cells for record in records(some, layout.separator)]
    lines = layout.last_header_line + np.arange(1, 1 + sum(counts), dtype=np.int32)
    numbered = list(zip(blocks, np.split(lines, np.cumsum(counts)[:-1])))
    skipped = max(0, layout.header_record.line - 1) + len(layout.further_headers)
    return Rows(numbered, layout.separator, sample, skipped)


def _count_rows(block: memoryview, separator: int, width: int, header: bytes) -> int:
    """0 unless each line has `width` cells, and is neither empty nor the header again."""
    text = np.frombuffer(block, np.uint8)
    ends, quotes = np.flatnonzero(text == _NEWLINE), np.flatnonzero(text == _QUOTE)
    starts = np.append(0, ends[:-1] + 1)
    is_separator = (text == separator).view(np.uint8)
    count_type = np.min_scalar_type((ends - starts).max())
    joins = np.add.reduceat(is_separator, starts, dtype=count_type).astype(int)
    if len(quotes):
        lines = np.searchsorted(ends, quotes)
        opens_cell = np.isin(text[quotes[::2] - 1], [separator, _NEWLINE, _QUOTE])
        if not (np.array_equal(lines[::2], lines[1::2]) and opens_cell.all()):
            return 0
        quoted = np.add.reduceat(is_separator, quotes, dtype=count_type)[::2]
        joins -= np.bincount(lines[::2], quoted, len(ends)).astype(int)

    def is_blank(at: Host) -> Host:
        return np.isin(text[at], [separator, *b' \t"\n'])

    may_be_empty = is_blank(starts) & is_blank(ends - 1) & is_blank(np.maximum(starts, ends - 2))
    may_be_header = (ends + 1 - starts == len(header)) & (text[starts] == (header or b"\n")[0])
    for line in np.flatnonzero(may_be_empty | may_be_header):
        written = bytes(block[starts[line] : ends[line] + 1])
        if written == header or not written.strip(bytes([separator, *b' \t"\n'])):
            return 0
    return len(ends) if (joins == width - 1).all() else 0


def _rewritten(finder: RowFinder, content: bytes, wanted: int, size: int) -> Rows:
    blocks: list[tuple[memoryview, Host]] = []
    cells: list[str] = []
    sample, stride = [], 1
    found, count = finder.rows(content), itertools.count()
    while True:
        text, lines, written = io.StringIO(), array("i"), 0
        write = csv.writer(text, lineterminator="\n").writerow
        for line, cells in found:
            lines.append(line)
            if next(count) % stride == 0:
                sample.append(cells)
                if len(sample) == 2 * wanted:
                    sample, stride = sample[::2], stride * 2
            if (written := written + write(cells)) > size:
                break
        if not lines:
            last = [cells] if sample and sample[-1] is not cells else []
            return Rows(blocks, ",", sample + last, finder.skipped)
        blocks.append((memoryview(text.getvalue().encode()), np.array(lines, np.int32)))
