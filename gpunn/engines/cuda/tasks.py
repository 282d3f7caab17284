"""Tasks, which are pieces of CUDA C that some blocks of threads run. Products are in products.py.

A task's code sees `member`, `thread`, and `block`, its own number among the task's blocks. Given a
`height`, each block of a task takes that many whole rows. Every thread reaches every barrier, and
no sum uses atomics, so results repeat to the bit.
"""

from dataclasses import dataclass

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.integers import ceil_div, next_power_of_two
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, Shape

THREADS = 256
WARP = 32
SHARED_BYTES = 48 * 2**10  # what a block may have on any GPU
BUSY_BLOCKS = 256  # about two for each of a large GPU's multiprocessors
_MOST_HELD = 16  # a thread that copies loads up to this many values before it stores any


@dataclass(frozen=True)
class Task:
    blocks: int
    code: str
    shared: int = 0  # elements of the `shared` array that it uses


def chained(tasks: list[Task]) -> Task:
    """Join tasks of one height, so that each block runs them one after another on its rows."""
    code = "\n__syncthreads();\n".join(f"{{\n{task.code}\n}}" for task in tasks)
    return Task(tasks[0].blocks, code, max(task.shared for task in tasks))


def on_one_thread(lines: list[str]) -> Task:
    return Task(1, "\n".join(["if (thread == 0) {", *lines, "}"]))


def each_element(shape: Shape, body: str, height: int | None = None) -> Task:
    """Run `body` for each element. It sees the `row`, the `column`, and the flat `index`."""
    blocks, span, size = _spans(shape, height)
    code = f"""
        #pragma unroll 1
        for (int turn = 0; turn < {ceil_div(span, THREADS)}; ++turn) {{
            {_locate(shape, span)}
            if (at >= {span} || index >= {size}) break;
            {body}
        }}"""
    return Task(blocks, code)


def copying(shape: Shape, source: str, target: str, height: int | None) -> Task:
    """Set the C expression `target` to `source`, for each element, with overlapping loads."""
    blocks, span, size = _spans(shape, height)
    turns = ceil_div(span, THREADS)
    rounds = ceil_div(turns, _MOST_HELD)
    held = ceil_div(turns, rounds)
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
    """Compute and store a kernel's nodes. `find_head` is code that declares its head's value."""
    known = [kernel.head] if kernel.head else []
    body = f"{find_head}\n{statements.store(kernel.stores, known)}"
    return each_element(kernel.shape, body, height)


def row_pass(kernel: Kernel, statements: Statements, height: int | None) -> Task:
    """A group of neighbouring threads takes each row, and shares its reductions by shuffles."""
    rows, columns = kernel.shape
    group = min(WARP, next_power_of_two(columns))
    height = min(rows, height or THREADS // group)
    each_column = f"for (int column = lane; column < {columns}; column += {group})"
    code = ""
    known: list[Node] = []
    for reduction in kernel.reductions:
        total = variable(reduction)
        operand = reduction.args[0]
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
    return Task(ceil_div(rows, height), code)


def _spans(shape: Shape, height: int | None) -> tuple[int, int, int]:
    """Count the blocks, the elements in each block, and the elements in all."""
    rows, columns = shape
    span = min(height, rows) * columns if height else THREADS
    return ceil_div(rows * columns, span), span, rows * columns


def _locate(shape: Shape, span: int) -> str:
    """Declare a thread's element in this `turn`. Past the end, its `row` is the last one."""
    rows, columns = shape
    ctype = "unsigned" if rows * columns < 2**31 else "size_t"  # size_t divides more slowly
    return f"""
        const {ctype} at = turn * THREADS + thread, index = ({ctype})block * {span} + at;
        const int row = min(index / {columns}, ({ctype}){rows - 1}), column = index % {columns};"""
