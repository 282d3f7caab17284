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
    """Return the tasks of a kernel whose head is a move. They must run one after another."""
    source = array(head.args[0])
    source_rows, width = head.args[0].shape

    def with_epilogue(value: str) -> Task:
        return elementwise(kernel, statements, f"const real {variable(head)} = {value};", height)

    if head.op == "shift":
        column = f"(column + {head.detail})"
        is_within = f"{column} >= 0 && {column} < {width}"
        return [with_epilogue(f"{is_within} ? {source}[(size_t)row * {width} + {column}] : 0")]
    table_rows = source_rows if head.op == "take" else head.shape[0]

    def id_of(row: str) -> str:
        """Ids are clamped, so that a bad one cannot reach outside the table."""
        return f"min(max((int){array(head.args[1])}[{row}], 0), {table_rows - 1})"

    if head.op == "take":
        return [with_epilogue(f"{source}[(size_t){id_of('row')} * {width} + column]")]
    result = array(kernel.stores[0])
    store = f"{result}[(size_t)id * {width} + column] = total;"
    stages = [
        each_element(head.shape, f"{result}[index] = 0;"),
        each_element(head.args[0].shape, _by_first_row(head.args[0].shape, source, id_of, store)),
    ]
    if kernel.has_epilogue:
        stages.append(with_epilogue(f"{result}[index]"))
    return stages


def merging(shape: Shape, values: str, ids: str, merged: str, first_ids: str) -> Task:
    """Sum the rows of `values` that share an id into the first of those rows of `merged`.

    That row gets its id in `first_ids`. Every other row gets zeros, and an id of -1.
    """
    store = "if (id >= 0) sum = total, first_id = id;"
    code = f"""
        real sum = 0, first_id = -1;
        {_by_first_row(shape, values, lambda row: f"(int){ids}[{row}]", store)}
        {merged}[index] = sum;
        if (column == 0) {first_ids}[row] = first_id;"""
    return each_element(shape, code)


def _by_first_row(shape: Shape, values: str, id_of: Callable[[str], str], store: str) -> str:
    """The first row with an `id` sums all that have it into `total`, so no atomics are needed."""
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
