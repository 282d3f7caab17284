"""Generated code that is the same for every network: copying rows, and sharing out the work."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from gpunn.engines.cpu.builder import Function, Index, Module
from gpunn.engines.cpu.layout import CACHE_LINE

_FLUSH_TO_ZERO = 0x8040  # MXCSR's bits for denormal results and denormal operands
_SPINS_BEFORE_YIELDING = 200
_COUNTERS = "inttoptr i64 %counters to ptr"
TASK = ("i64 %memory", "i64 %call", "i64 %step", "i64 %task")  # the last is a shard, or a part
COUNTER_SPACING = 2 * CACHE_LINE // 8  # in int64s; neighbouring lines are fetched in pairs


def yield_address() -> int:
    """The system's function that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@contextlib.contextmanager
def flushing_denormals(f: Function) -> Iterator[None]:
    """Denormals are very slow on x86, though not on Arm. The caller gets its own flags back."""
    if not f.target.processor.is_x86:
        yield
        return
    theirs, ours = f.get("alloca i32"), f.get("alloca i32")
    f.intrinsic("x86.sse.stmxcsr", "void", ("ptr", theirs))
    f.store(f.get(f"or i32 {f.load(theirs, 'i32')}, {_FLUSH_TO_ZERO}"), ours, "i32")
    f.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", ours))
    yield
    f.intrinsic("x86.sse.ldmxcsr", "void", ("ptr", theirs))


def prefetch(f: Function, address: str, level: int = 1) -> None:
    locality = ("i32", 4 - level)
    f.intrinsic("prefetch.p0", "void", ("ptr", address), ("i32", 0), locality, ("i32", 1))


def copy_row(f: Function, source: str, destination: str, columns: int, upcoming: str = "") -> None:
    """Copy exactly `columns` elements, since one side is not padded, and prefetch `upcoming`."""
    lanes, line = f.target.lanes, CACHE_LINE // f.target.itemsize

    def copy(count: int, column: Index) -> None:
        if upcoming:
            prefetch(f, f.address(upcoming, (column, 1)))
        for start in range(0, count, lanes):
            kind, at = f"<{min(lanes, count - start)} x {f.target.real}>", (column.plus(start), 1)
            f.store(f.load(f.address(source, at), kind), f.address(destination, at), kind)

    whole = columns - columns % line
    f.loop(0, whole, line, lambda column: copy(line, column))
    if columns > whole:
        copy(columns - whole, Index("0", whole))


def write_worker(module: Module, phases: list[str], tasks: int) -> None:
    """Define `work`, which any number of threads may call to take some steps together.

    Each phase of a step is `tasks` calls of one function. A thread claims its own task and then
    any that are left, so a thread that is late or descheduled between tasks holds nobody up.
    Which thread runs a task never changes its result.

    Counter 0 counts finished tasks; counter 1 + t holds task t's next unclaimed phase.
    They have already counted `earlier` steps, of other calls.
    """
    names = ("memory", "call", "first", "last", "counters", "thread", "yield", "earlier")
    f, wait = Function(module, *(f"i64 %{name}" for name in names)), _write_wait(module)
    share = _write_share(module, tasks, wait) if tasks > 1 else ""

    def phases_before(step: Index | str, each: int) -> str:
        return f.integer("mul", f.integer("add", step, "%earlier"), len(phases) * each)

    def step(index: Index) -> None:
        task = f"i64 %memory, i64 %call, i64 {index.variable}"
        for place, phase in enumerate(phases):
            if share:
                number = f.integer("add", phases_before(index, 1), place)
                rest = f"ptr @{phase}, i64 {number}, i64 %counters, i64 %thread, i64 %yield"
                f.do(f"call void @{share}({task}, {rest})")
            else:
                f.do(f"call void @{phase}({task}, i64 0)")

    before, after = (phases_before(end, tasks) for end in ("%first", "%last"))
    f.do(f"call void @{wait}(i64 %counters, i64 {before}, i64 %yield)")
    with flushing_denormals(f):
        f.loop("%first", "%last", 1, step)
    if not share:
        f.do(f"store atomic i64 {after}, ptr {f.get(_COUNTERS)} release, align 8")
    module.define(f, "work")


def _write_share(module: Module, tasks: int, wait: str) -> str:
    task = "i64 %memory, i64 %call, i64 %step"
    f = Function(module, task, "ptr %function, i64 %phase, i64 %counters, i64 %thread, i64 %yield")
    counters, following = f.get(_COUNTERS), f.integer("add", "%phase", 1)

    def attempt(turn: Index) -> None:
        own = f.integer("urem", f.integer("add", turn, "%thread"), tasks)
        claim = f.address(counters, (Index(own, 1), COUNTER_SPACING), element="i64")
        seen = f.get(f"load atomic i64, ptr {claim} monotonic, align 8")
        with f.when(f.integer("icmp eq", seen, "%phase")):
            swap = f.get(f"cmpxchg ptr {claim}, i64 {seen}, i64 {following} acquire monotonic")
            with f.when(f.get(f"extractvalue {{i64, i1}} {swap}, 1")):
                f.do(f"call void %function({task}, i64 {own})")
                f.get(f"atomicrmw add ptr {counters}, i64 1 release")

    f.loop(0, tasks, 1, attempt)
    goal = f.integer("mul", following, tasks)
    f.do(f"call void @{wait}(i64 %counters, i64 {goal}, i64 %yield)")
    return module.define(f)


def _write_wait(module: Module) -> str:
    f = Function(module, "i64 %counters", "i64 %goal", "i64 %yield")
    counters = f.get(_COUNTERS)
    f.do("br label %wait")
    f.enter("wait")
    spins = f.get("phi i64 [0, %start], [%more, %again]")
    done = f.get(f"load atomic i64, ptr {counters} acquire, align 8")
    f.do(f"br i1 {f.integer('icmp sge', done, '%goal')}, label %ready, label %idle")
    f.enter("idle")
    if f.target.processor.is_x86:
        f.intrinsic("x86.sse2.pause", "void")
    with f.when(f.integer("icmp sgt", spins, _SPINS_BEFORE_YIELDING)):
        f.get(f"call i32 {f.get('inttoptr i64 %yield to ptr')}()")
    f.do("br label %again")
    f.enter("again")
    f.do(f"%more = add i64 {spins}, 1")
    f.do("br label %wait")
    f.enter("ready")
    return module.define(f)
