"""Tasks: the CUDA C that some blocks of threads run. These are the kinds with no long sum.

A task's code sees `member`, `thread`, and `block`, its own number among the task's blocks. Given a
`height`, a task has each block take so many whole rows. Every thread reaches every barrier, and no
sum uses atomics, so results repeat to the bit.
"""

from dataclasses import dataclass

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, Shape

THREADS = 256
WARP = 32
SHARED_BYTES = 48 * 2**10  # what a block may have on any GPU
BUSY_BLOCKS = 256  # about two for each of a large GPU's multiprocessors
_MOST_HELD = 16  # values that a thread loads before it stores any


@dataclass(frozen=True)
class Task:
    blocks: int
    code: str
    shared: int = 0  # elements of the `shared` array that it uses


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return -(-items // per_block)


def chained(tasks: list[Task]) -> Task:
    """Tasks of one height, which each block runs one after another on its own rows."""
    code = "\n__syncthreads();\n".join(f"{{\n{task.code}\n}}" for task in tasks)
    return Task(tasks[0].blocks, code, max(task.shared for task in tasks))


def on_one_thread(lines: list[str]) -> Task:
    return Task(1, "\n".join(["if (thread == 0) {", *lines, "}"]))


def each_element(shape: Shape, body: str, height: int | None = None) -> Task:
    """`body` sees an element's `row` and `column`, and its `index` in the whole."""
    blocks, span, size = _spans(shape, height)
    code = f"""
        #pragma unroll 1
        for (int turn = 0; turn < {blocks_for(span)}; ++turn) {{
            {_locate(shape, span)}
            if (at >= {span} || index >= {size}) break;
            {body}
        }}"""
    return Task(blocks, code)


def copying(shape: Shape, source: str, target: str, height: int | None) -> Task:
    """Set the C expression `target` to `source`, for each element. Its loads overlap."""
    blocks, span, size = _spans(shape, height)
    turns = blocks_for(span)
    held = blocks_for(turns, blocks_for(turns, _MOST_HELD))
    code = f"""
        #pragma unroll 1
        for (int first = 0; first < {turns}; first += {held}) {{
            real held[{held}];
            #pragma unroll
            for (int n = 0; n < {held}; ++n) {{
                const int turn = first + n;
                {_locate(shape, span)}
                held[n] = {source};
            }}
            #pragma unroll
            for (int n = 0; n < {held}; ++n) {{
                const int turn = first + n;
                {_locate(shape, span)}
                if (at < {span} && index < {size}) {target} = held[n];
            }}
        }}"""
    return Task(blocks, code)


def elementwise(
    kernel: Kernel, statements: Statements, find_head: str = "", height: int | None = None
) -> Task:
    known = [kernel.head] if kernel.head else []
    body = f"{find_head}\n{statements.store(kernel.stores, known)}"
    return each_element(kernel.shape, body, height)


def row_pass(kernel: Kernel, statements: Statements, height: int | None) -> Task:
    """A group of neighbouring threads takes each row, and shares its reductions by shuffles."""
    rows, columns = kernel.shape
    group = min(WARP, 1 << (columns - 1).bit_length())
    height = min(rows, height or THREADS // group)
    each_column = f"for (int column = lane; column < {columns}; column += {group})"
    code = ""
    known: list[Node] = []
    for reduction in kernel.reductions:
        total, operand = variable(reduction), reduction.args[0]
        is_sum = reduction.op == "row_sum"
        combine = "{} + {}" if is_sum else "maximum({}, {})"
        shuffled = f"__shfl_xor_sync(0xffffffffu, {total}, gap)"
        code += f"""
            real {total} = {"0" if is_sum else "-INFINITE"};
            {each_column} {{
                {statements.compute([operand], known)}
                {total} = {combine.format(total, variable(operand))};
            }}
            for (int gap = {group // 2}; gap; gap /= 2) {{
                {total} = {combine.format(total, shuffled)};
            }}"""
        known.append(reduction)
    wide = [node for node in kernel.stores if node.shape[1] > 1]
    narrow = [node for node in kernel.stores if node.shape[1] == 1]
    # All of a warp's lanes must reach its shuffles, so those with no row repeat the last.
    code = f"""
        const int lane = thread % {group}, end = min((block + 1) * {height}, {rows});
        int warp_row = block * {height} + thread / {WARP} * {WARP // group};
        #pragma unroll 1
        for (; warp_row < end; warp_row += {THREADS // group}) {{
            const int own_row = warp_row + thread % {WARP} / {group}, row = min(own_row, end - 1);
            {code}
            if (own_row < end) {{
                {each_column} {{
                    {statements.store(wide, known)}
                }}
                if (lane == 0) {{
                    {statements.store(narrow, known)}
                }}
            }}
        }}"""
    return Task(blocks_for(rows, height), code)


def _spans(shape: Shape, height: int | None) -> tuple[int, int, int]:
    """The number of blocks, of elements in each, and of elements in all."""
    rows, columns = shape
    span = min(height, rows) * columns if height else THREADS
    return blocks_for(rows * columns, span), span, rows * columns


def _locate(shape: Shape, span: int) -> str:
    """Which element a thread has in this `turn`. Its row is a real one, even past the end."""
    rows, columns = shape
    whole = "unsigned" if rows * columns < 2**31 else "size_t"  # which divides more slowly
    return f"""
        const {whole} at = turn * THREADS + thread, index = ({whole})block * {span} + at;
        const int row = min(index / {columns}, ({whole}){rows - 1}), column = index % {columns};"""
