"""Trace a job's functions. Inputs and outputs are named, and back ends find memory by name."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.engines.base import Job
from gpunn.engines.trace.independence import require_independent_rows, require_same_work
from gpunn.engines.trace.ir import SCALAR, Graph, Kind, Shape
from gpunn.engines.trace.traced import Traced
from gpunn.engines.trace.tracer import Tracer
from gpunn.errors import TraceError
from gpunn.forking import cached_property
from gpunn.interface import SQUARED_NORM, USES, Arrays, Evaluate, Forward, Rows, Update

SUM = "sum."  # prefixes the outputs of `gradients`, which are inputs of `adjust`
# A table is a parameter whose rows are looked up by id. Its gradient is two outputs, each with a
# row for every row of the batch: the values, and the id that they belong to, or -1 if absent.
VALUES = "values."
IDS = "ids."
ROW_INPUTS = ("x", "y", "weight", "position")  # the fields of Rows that have the batch's rows
_PROBE_ROW_COUNTS = 10_007, 10_009  # primes, which no other size in a trace is likely to equal


@dataclass(frozen=True)
class StepTrace:
    """A traced step. Traces with equal text are equal, so one can key a cache of compiled code."""

    text: str
    gradients: Graph = field(compare=False)
    adjust: Graph = field(compare=False)
    variables: dict[str, Shape] = field(compare=False)  # parameters and state
    rows: dict[str, Shape] = field(compare=False)  # the fields of Rows
    updates: dict[str, Graph] = field(compare=False)  # their amount comes in as "rate"

    @cached_property
    def needs_norm(self) -> bool:
        """Whether `adjust` reads the squared norm of the whole gradient."""
        return any(node.detail == SUM + SQUARED_NORM for node in self.adjust.live())

    @property
    def tables(self) -> list[str]:
        """The parameters of which a step reads and changes only a few rows."""
        return [name for name in self.variables if IDS + name in self.gradients.outputs]

    @property
    def gradient_shapes(self) -> dict[str, Shape]:
        """The shape of each gradient that is not a table's."""
        sums = self.sums.items()
        return {name: shape for name, shape in sums if name.removeprefix(SUM) in self.variables}

    @property
    def is_sparse(self) -> bool:
        return any(node.kind == "sparse" for node in self.gradients.live())

    @property
    def looks_rows_up(self) -> bool:
        return any(node.op in ("take", "sum_by_id") for node in self.gradients.live())

    @property
    def sums(self) -> dict[str, Shape]:
        outputs = self.gradients.outputs
        return {name: node.shape for name, node in outputs.items() if name.startswith(SUM)}

    @cached_property
    def totals(self) -> list[str]:
        """The sums that are logged at each step, since they are no parameter's gradient."""
        owners = {name: name.removeprefix(SUM).removesuffix(USES) for name in self.sums}
        totals = [name for name, owner in owners.items() if owner not in self.variables]
        if self.needs_norm:
            totals.append(SUM + SQUARED_NORM)
        return totals

    @property
    def scalars(self) -> list[str]:
        """Variables that one part of `adjust` may read while another writes them.

        A back end copies these before `adjust`, which then reads the copies.
        """
        return [name for name, node in self.adjust.outputs.items() if node.shape == SCALAR]


@dataclass(frozen=True)
class ForwardTrace:
    text: str
    graph: Graph = field(compare=False)
    variables: dict[str, Shape] = field(compare=False)
    x: Shape = field(compare=False)


def _cached_by_job_key(trace: Callable[[Job, int], StepTrace]) -> Callable[[Job, int], StepTrace]:
    """Reuse the traces of jobs that have a key. Tracing takes a millisecond or two."""

    # A job cannot be an argument here: it is not hashable, and the cache would keep its arrays.
    @functools.lru_cache(maxsize=32)
    def cache_entry(*key: object) -> list[StepTrace]:
        return []

    @functools.wraps(trace)
    def cached(job: Job, rows: int) -> StepTrace:
        if not job.key:
            return trace(job, rows)
        shapes = tuple(job.variable_shapes.items())
        flags = job.is_sparse, job.is_shared, job.needs_norm
        entry = cache_entry(job.key, shapes, job.batch, job.targets, job.dtype, flags, rows)
        if not entry:
            entry.append(trace(job, rows))
        return entry[0]

    return cached


@_cached_by_job_key
def trace_step(job: Job, rows: int) -> StepTrace:
    """Trace both halves of a step, and the updates. `gradients` takes `rows` rows at a time."""
    gradients = _trace_checked_sums(job, job.step.gradients, rows)
    with _as_trace_error():
        adjust = _trace_adjust(job, gradients)
        updates = {name: _trace_update(job, update) for name, update in job.updates.items()}
    return _step_trace(job, rows, gradients, adjust, updates)


@_cached_by_job_key
def trace_evaluation(job: Job, rows: int) -> StepTrace:
    """Trace `job.evaluate` as a step that adjusts nothing, so that back ends can run it as one.

    The variables are those of the job's step, in the same order, so they lie in the same places.
    """
    assert job.evaluate is not None
    sums = _trace_checked_sums(job, job.evaluate, rows)
    return _step_trace(job, rows, sums, adjust=Graph(job.dtype.name), updates={})


def _trace_adjust(job: Job, gradients: Graph) -> Graph:
    """Trace the second half of a step. This also rewrites the tables' outputs in `gradients`."""
    xp = Tracer(job.dtype)
    sums = {
        name.removeprefix(SUM): xp.input(name, node.shape)
        for name, node in gradients.outputs.items()
    }
    for name in job.parameters:
        # Other processes look up other rows, so a shared job needs the dense gradient.
        is_table = name + USES in sums and sums[name].shape[0] > job.batch and not job.is_shared
        if is_table:
            _output_table_rows(gradients, name)
            sums[name + USES] = xp.ones(sums[name].shape)  # only used rows will be adjusted
    if job.needs_norm:
        sums[SQUARED_NORM] = xp.input(SUM + SQUARED_NORM, SCALAR)
    rate = xp.input("rate", SCALAR)
    _output(xp, job.step.adjust(_variables(job, xp), sums, rate, xp))
    return xp.graph


def _trace_update(job: Job, update: Update) -> Graph:
    xp = Tracer(job.dtype)
    _output(xp, update(_variables(job, xp), xp.input("rate", SCALAR), xp))
    return xp.graph


def _output_table_rows(gradients: Graph, table: str) -> None:
    """Output the operands of a table's `sum_by_id`, since its result has every row of the table."""
    del gradients.outputs[SUM + table + USES]
    (sum_by_id,) = gradients.outputs.pop(SUM + table).args
    xp = Tracer(np.dtype(gradients.dtype))
    xp.graph = gradients
    values, ids = (Traced(xp, node) for node in sum_by_id.args)
    xp.output(VALUES + table, values)
    is_present = xp.input("weight", ids.node.shape) > 0
    xp.output(IDS + table, xp.where(is_present, ids, -1.0))


def _row_shapes(job: Job, rows: int) -> dict[str, Shape]:
    widths = {"x": job.inputs, "y": job.targets, "weight": 1, "position": 1}
    return {name: (rows, width) for name, width in widths.items()} | {"key": SCALAR}


def _variables(job: Job, xp: Tracer) -> Arrays:
    return {name: xp.input(name, shape) for name, shape in job.variable_shapes.items()}


def _output(xp: Tracer, arrays: Arrays, prefix: str = "") -> None:
    for name, array in arrays.items():
        xp.output(prefix + name, array)


def _trace_checked_sums(job: Job, function: Evaluate, rows: int) -> Graph:
    graph = _trace_sums(job, function, rows)
    require_independent_rows(graph, ROW_INPUTS)
    if job.key is None:  # only users' own functions have no key
        require_same_work(*(_trace_sums(job, function, count) for count in _PROBE_ROW_COUNTS))
    return graph


def _trace_sums(job: Job, function: Evaluate, rows: int) -> Graph:
    xp = Tracer(job.dtype)
    kinds: dict[str, Kind] = {"position": "uint", "key": "uint"}
    if job.is_sparse:
        kinds["x"] = "sparse"
    fields = {
        name: xp.input(name, shape, kinds.get(name, "float"))
        for name, shape in _row_shapes(job, rows).items()
    }
    with _as_trace_error():
        _output(xp, function(_variables(job, xp), Rows(**fields), xp), SUM)
    return xp.graph


def _step_trace(
    job: Job, rows: int, sums: Graph, adjust: Graph, updates: dict[str, Graph]
) -> StepTrace:
    shapes = job.variable_shapes
    fields = _row_shapes(job, rows)
    text = "\n".join(map(str, [shapes, fields, sums, adjust, *updates, *updates.values()]))
    return StepTrace(text, sums, adjust, shapes, fields, updates)


def trace_forward(
    forward: Forward, parameters: Arrays, x: Shape, dtype: np.dtype[Any]
) -> ForwardTrace:
    shapes = {name: array.shape for name, array in parameters.items()}
    xp = Tracer(dtype)
    with _as_trace_error():
        traced = {name: xp.input(name, shape) for name, shape in shapes.items()}
        xp.output("result", forward(traced, xp.input("x", x), xp))
    return ForwardTrace(f"{shapes}\n{xp.graph}", xp.graph, shapes, x)


@contextlib.contextmanager
def _as_trace_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError) as error:  # such as np.tanh(z) or z.clip(0)
        raise TraceError(f"{error}. Only xp's functions and operators can be compiled.") from error
