"""Checking that each row of a traced function's result depends on that row alone.

Compiled code pads a batch and shares it out between threads, so it sees other rows than were given.
"""

from collections.abc import Collection

from gpunn.engines.trace.ir import Graph, Node, sums_rows, transposes_right
from gpunn.errors import TraceError

_REASON = (
    "Compiled code pads a batch and shares its rows out, so each row's value must depend on that "
    'row alone. Write it so, or pass engine="eager".'
)


def require_independent_rows(graph: Graph, row_inputs: Collection[str]) -> None:
    """Refuse a sum over rows that flows back into rows, or into another such sum."""
    by_row: set[Node] = set()  # these have a row for each row of the batch
    summed: set[Node] = set()  # these depend on a sum over the batch
    for node in graph.live():
        reads_rows = not by_row.isdisjoint(node.args)
        reads_sums = not summed.isdisjoint(node.args)
        if reads_rows and reads_sums:
            raise TraceError(f"A sum over rows is used in each row's value. {_REASON}")
        if transposes_right(node) and node.args[1] in by_row:
            raise TraceError(f"A product pairs rows with other rows. {_REASON}")
        if node.op == "take" and node.args[0] in by_row:
            raise TraceError(f"A row is taken from among the other rows. {_REASON}")
        if reads_sums or (reads_rows and sums_rows(node)):
            summed.add(node)
        elif reads_rows or (node.op == "input" and node.detail in row_inputs):
            by_row.add(node)


def require_same_work(graph: Graph, with_more_rows: Graph) -> None:
    """Refuse a function that uses the number of rows, as dividing by `z.shape[0]` does."""

    def work(graph: Graph) -> list[tuple[str, str]]:
        return [(node.op, repr(node.detail)) for node in graph.live()]

    if work(graph) != work(with_more_rows):
        raise TraceError(f"The number of rows is used in each row's value. {_REASON}")
