"""Generated code that is the same for every network: copying rows, and sharing out the work."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module
from gpunn.engines.cpu.layout import CACHE_LINE, cache_line_elements
from gpunn.engines.integers import round_down

_FLUSH_TO_ZERO = 0x8040  # MXCSR's bits for denormal results and denormal operands
_SPINS_BEFORE_YIELDING = 200  # a short wait is quicker without a system call
_COUNTERS = "inttoptr i64 %counters to ptr"
# The parameters of a phase's function. A task is a shard of the batch, or a part of a kernel.
TASK = ("i64 %memory", "i64 %call", "i64 %step", "i64 %task")
WORK_PARAMETERS = ("memory", "call", "first", "last", "counters", "thread", "yield", "earlier")
COUNTER_SPACING = 2 * CACHE_LINE // 8  # in int64s; neighbouring lines are fetched in pairs


def yield_address() -> int:
    """Return the address of the system's function that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextlib.contextmanager
def flushing_denormals(f: Function) -> Iterator[None]:
    """Treat denormals as 0 inside, since they are very slow on x86. Then restore the flags."""
    if not f.target.processor.is_x86:
        yield
        return
    saved = f.assign("alloca i32")
    flushing = f.assign("alloca i32")
    f.intrinsic("x86.sse.stmxcsr", "void", ("ptr", saved))
    f.store(f.assign(f"or i32 {f.load(saved, 'i32')}, {_FLUSH_TO_ZERO}"), flushing, "i32")
    f.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", flushing))
    yield
    f.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", saved))


def pause(f: Function) -> None:
    """Tell the processor that this is a spin loop."""
    if f.target.processor.is_x86:
        f.intrinsic("x86.sse2.pause", "void")


def prefetch(f: Function, address: str, level: int = 1) -> None:
    """Fetch a line into this level of the data cache, for reading."""
    for_reading = "i32", 0
    locality = "i32", 4 - level
    as_data = "i32", 1
    f.intrinsic("prefetch.p0", "void", ("ptr", address), for_reading, locality, as_data)


def copy_row(f: Function, source: str, destination: str, columns: int, upcoming: str = "") -> None:
    """Copy exactly `columns` elements, since one side is not padded, and prefetch `upcoming`."""
    lanes = f.target.lanes
    line = cache_line_elements(f.target)

    def copy(count: int, first: Index) -> None:
        if upcoming:
            prefetch(f, f.element_address(upcoming, first))
        for start in range(0, count, lanes):
            kind = f"<{min(lanes, count - start)} x {f.target.real}>"
            value = f.load(f.element_address(source, first.plus(start)), kind)
            f.store(value, f.element_address(destination, first.plus(start)), kind)

    in_full_lines = round_down(columns, line)
    f.loop(0, in_full_lines, line, lambda first: copy(line, first))
    if columns > in_full_lines:
        copy(columns - in_full_lines, ZERO.plus(in_full_lines))


def write_worker(module: Module, phases: list[str], tasks: int) -> None:
    """Define `work`, which any number of threads may call to take some steps together.

    Each phase of a step is `tasks` calls of one function. A thread claims its own task and then
    any that are left, so a thread that is late or descheduled between tasks holds nobody up.
    Which thread runs a task never changes its result.

    Counter 0 counts finished tasks; counter 1 + t holds task t's next unclaimed phase.
    When `work` is called, the counters have already counted `earlier` steps of other calls.
    """
    f = Function(module, *(f"i64 %{name}" for name in WORK_PARAMETERS))
    wait = _write_wait(module)
    run_phase = _write_run_phase(module, tasks, wait) if tasks > 1 else None

    def count_before(step: Index | str, per_phase: int) -> str:
        return f.integer("mul", f.integer("add", step, "%earlier"), len(phases) * per_phase)

    def step(index: Index) -> None:
        task = f"i64 %memory, i64 %call, i64 {index.variable}"
        for place, phase in enumerate(phases):
            if run_phase:
                number = f.integer("add", count_before(index, per_phase=1), place)
                rest = f"ptr @{phase}, i64 {number}, i64 %counters, i64 %thread, i64 %yield"
                f.emit(f"call void @{run_phase}({task}, {rest})")
            else:
                f.emit(f"call void @{phase}({task}, i64 0)")

    tasks_before = count_before("%first", per_phase=tasks)
    tasks_after = count_before("%last", per_phase=tasks)
    f.call_with_integers(f"@{wait}", "%counters", tasks_before, "%yield")
    with flushing_denormals(f):
        f.loop("%first", "%last", 1, step)
    if not run_phase:  # a lone thread counts all of its tasks at the end
        f.emit(f"store atomic i64 {tasks_after}, ptr {f.assign(_COUNTERS)} release, align 8")
    module.define(f, "work")


def _write_run_phase(module: Module, tasks: int, wait: str) -> str:
    """Define a function that claims and runs tasks of a phase, and waits for the rest."""
    context = "i64 %memory, i64 %call, i64 %step"
    rest = "ptr %function, i64 %phase, i64 %counters, i64 %thread, i64 %yield"
    f = Function(module, context, rest)
    counters = f.assign(_COUNTERS)
    next_phase = f.integer("add", "%phase", 1)

    def attempt(turn: Index) -> None:
        task = f.integer("urem", f.integer("add", turn, "%thread"), tasks)
        claim = f.address(counters, (Index(task).plus(1), COUNTER_SPACING), element="i64")
        seen = f.assign(f"load atomic i64, ptr {claim} monotonic, align 8")
        with f.when(f.integer("icmp eq", seen, "%phase")):
            swap = f.assign(f"cmpxchg ptr {claim}, i64 {seen}, i64 {next_phase} acquire monotonic")
            is_claimed = f.assign(f"extractvalue {{i64, i1}} {swap}, 1")
            with f.when(is_claimed):
                f.emit(f"call void %function({context}, i64 {task})")
                f.assign(f"atomicrmw add ptr {counters}, i64 1 release")

    f.loop(0, tasks, 1, attempt)
    goal = f.integer("mul", next_phase, tasks)
    f.call_with_integers(f"@{wait}", "%counters", goal, "%yield")
    return module.define(f)


def _write_wait(module: Module) -> str:
    """Define a function that spins, and then yields, until `%goal` tasks have finished."""
    f = Function(module, "i64 %counters", "i64 %goal", "i64 %yield")
    counters = f.assign(_COUNTERS)
    f.fall_into("wait")
    spins = f.assign("phi i64 [0, %start], [%more, %again]")
    done = f.assign(f"load atomic i64, ptr {counters} acquire, align 8")
    f.branch(f.integer("icmp sge", done, "%goal"), "ready", "idle")
    f.enter("idle")
    pause(f)
    with f.when(f.integer("icmp sgt", spins, _SPINS_BEFORE_YIELDING)):
        yield_core = f.assign("inttoptr i64 %yield to ptr")
        f.assign(f"call i32 {yield_core}()")
    f.fall_into("again")
    f.emit(f"%more = add i64 {spins}, 1")
    f.emit("br label %wait")
    f.enter("ready")
    return module.define(f)
