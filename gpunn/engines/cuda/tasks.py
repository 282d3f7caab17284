"""Tasks: the CUDA C that some blocks of threads run. These are the kinds with no long sum.

A task's code sees `member`, `thread`, and `block`, its own number among the task's blocks. Every
thread reaches every barrier and shuffle, and no sum uses atomics, so results repeat to the bit.
"""

from dataclasses import dataclass

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, Shape

THREADS = 256
WARP = 32


@dataclass(frozen=True)
class Task:
    blocks: int
    code: str
    shared: int = 0  # elements of the `shared` array that it uses


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return -(-items // per_block)


def on_one_thread(lines: list[str]) -> Task:
    return Task(1, "\n".join(["if (thread == 0) {", *lines, "}"]))


def each_element(shape: Shape, body: str) -> Task:
    rows, columns = shape
    code = f"""
        const size_t index = (size_t)block * THREADS + thread;
        if (index < {rows * columns}) {{
            const int row = index / {columns}, column = index % {columns};
            {body}
        }}"""
    return Task(blocks_for(rows * columns), code)


def elementwise(kernel: Kernel, statements: Statements, find_head: str = "") -> Task:
    known = [kernel.head] if kernel.head else []
    return each_element(kernel.shape, f"{find_head}\n{statements.store(kernel.stores, known)}")


def row_pass(kernel: Kernel, statements: Statements) -> Task:
    """A group of neighbouring threads takes each row, and shares its reductions by shuffles."""
    rows, columns = kernel.shape
    group = min(WARP, 1 << (columns - 1).bit_length())
    each_column = f"for (int column = lane; column < {columns}; column += {group})"
    code = f"""
        const int lane = thread % {group}, own_row = block * {THREADS // group} + thread / {group};
        const int row = own_row < {rows} ? own_row : {rows - 1};"""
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
    code += f"""
        if (own_row < {rows}) {{
            {each_column} {{
                {statements.store(wide, known)}
            }}
            if (lane == 0) {{
                {statements.store(narrow, known)}
            }}
        }}"""
    return Task(blocks_for(rows, THREADS // group), code)
