"""Tasks that move values: shifting columns, taking rows by id, and summing rows by id."""

from collections.abc import Callable

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.tasks import Task, each_element, elementwise
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node


def move_stages(
    kernel: Kernel, head: Node, statements: Statements, array: Callable[[Node], str]
) -> list[Task]:
    """Tasks to run one after another."""
    source, width = array(head.args[0]), head.args[0].shape[1]

    def with_tail(value: str) -> Task:
        return elementwise(kernel, statements, f"const real {variable(head)} = {value};")

    if head.op == "shift":
        column = f"(column + {head.detail})"
        is_within = f"{column} >= 0 && {column} < {width}"
        return [with_tail(f"{is_within} ? {source}[(size_t)row * {width} + {column}] : 0")]
    count = head.args[0].shape[0] if head.op == "take" else head.shape[0]

    def id_of(row: str) -> str:  # it is kept within the table, whatever the row holds
        return f"min(max((int){array(head.args[1])}[{row}], 0), {count - 1})"

    if head.op == "take":
        return [with_tail(f"{source}[(size_t){id_of('row')} * {width} + column]")]
    # The first row with an id adds up all that have it, so that no sum needs atomics.
    result, rows = array(kernel.stores[0]), head.args[0].shape[0]
    add_up = f"""
        const int id = {id_of("row")};
        int other = 0;
        while ({id_of("other")} != id) ++other;
        if (other == row) {{
            real total = 0;
            for (; other < {rows}; ++other)
                if ({id_of("other")} == id) total += {source}[(size_t)other * {width} + column];
            {result}[(size_t)id * {width} + column] = total;
        }}"""
    stages = [
        each_element(head.shape, f"{result}[index] = 0;"),
        each_element((rows, width), add_up),
    ]
    return stages if kernel.is_bare else [*stages, with_tail(f"{result}[index]")]
