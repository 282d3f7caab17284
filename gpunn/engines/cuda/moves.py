"""Tasks that move values: shifting columns, taking rows by id, and summing rows by id."""

from collections.abc import Callable

from gpunn.engines.cuda.expressions import Statements, variable
from gpunn.engines.cuda.tasks import Task, each_element, elementwise
from gpunn.engines.trace.fusion import Kernel
from gpunn.engines.trace.ir import Node, Shape


def move_stages(
    kernel: Kernel,
    head: Node,
    statements: Statements,
    array: Callable[[Node], str],
    height: int | None,
) -> list[Task]:
    """Tasks to run one after another."""
    source, width = array(head.args[0]), head.args[0].shape[1]

    def with_tail(value: str) -> Task:
        return elementwise(kernel, statements, f"const real {variable(head)} = {value};", height)

    if head.op == "shift":
        column = f"(column + {head.detail})"
        is_within = f"{column} >= 0 && {column} < {width}"
        return [with_tail(f"{is_within} ? {source}[(size_t)row * {width} + {column}] : 0")]
    count = head.args[0].shape[0] if head.op == "take" else head.shape[0]

    def id_of(row: str) -> str:  # it is kept within the table, whatever the row holds
        return f"min(max((int){array(head.args[1])}[{row}], 0), {count - 1})"

    if head.op == "take":
        return [with_tail(f"{source}[(size_t){id_of('row')} * {width} + column]")]
    result = array(kernel.stores[0])
    store = f"{result}[(size_t)id * {width} + column] = total;"
    stages = [
        each_element(head.shape, f"{result}[index] = 0;"),
        each_element(head.args[0].shape, _by_first_row(head.args[0].shape, source, id_of, store)),
    ]
    return stages if kernel.is_bare else [*stages, with_tail(f"{result}[index]")]


def merging(shape: Shape, values: str, ids: str, merged: str, first_ids: str) -> Task:
    """In `merged`, the first row with an id has their sum. Other rows have 0, and an id of -1."""
    store = "if (id >= 0) sum = total, first_id = id;"
    code = f"""
        real sum = 0, first_id = -1;
        {_by_first_row(shape, values, lambda row: f"(int){ids}[{row}]", store)}
        {merged}[index] = sum;
        if (column == 0) {first_ids}[row] = first_id;"""
    return each_element(shape, code)


def _by_first_row(shape: Shape, values: str, id_of: Callable[[str], str], store: str) -> str:
    """The first row with an `id` finds the `total` of all that have it, so none needs atomics."""
    rows, width = shape
    return f"""
        const int id = {id_of("row")};
        int first = {rows}, last = 0;
        #pragma unroll 16
        for (int other = 0; other < {rows}; ++other) {{  // with no branch, its loads overlap
            const bool is_same = {id_of("other")} == id;
            first = min(first, is_same ? other : {rows});
            last = is_same ? other : last;
        }}
        if (first == row) {{
            real total = 0;
            #pragma unroll 16
            for (int other = first; other <= last; ++other) {{
                const real value = {values}[(size_t)other * {width} + column];
                total += {id_of("other")} == id ? value : 0;
            }}
            {store}
        }}"""
