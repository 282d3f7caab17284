"""A pool of threads that help with one short native call after another, and sleep in between.

A helper stays in native code for its whole life, so waking it needs no GIL. The caller never waits
for one that has not started a task, so it does no harm if one is late, or is lost in a fork.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunn.engines.cpu.builder import Function, Index, Module, Target
from gpunn.engines.cpu.runtime import COUNTER_SPACING, pause, yield_address

# Each helper has a mailbox, which holds a request's address or one of these. After the mailbox
# comes the address of the lock that the helper sleeps on.
_EMPTY = 0
_ASLEEP = 1
_STOP = 2
_POLLS_BEFORE_SLEEPING = 400  # these take about as long as going to sleep does


class _Request(NamedTuple):
    """A function that the pool may be asked to run, with its arguments, as int64s in memory."""

    work: int  # as `write_worker` defines it
    memory: int
    call: int
    counters: int
    threads: int
    mailboxes: int
    yield_core: int  # the address of the system's function for that
    release_lock: int  # the address of Python's function for that
    rounds: int = 0  # how often it has been started


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _field(f: Function, request: str, name: str) -> str:
    return f.element_address(request, _Request._fields.index(name), "i64")


def _lock_of(f: Function, mailbox: str) -> str:
    return f.load(f.element_address(mailbox, 1, "i64"), "ptr")


def _call_work(f: Function, request: str, thread: int | str) -> None:
    """Take part in one step of the request's latest round."""
    rounds = f.assign(f"load atomic i64, ptr {_field(f, request, 'rounds')} acquire, align 8")
    memory, call, counters, yield_core = (
        f.load(_field(f, request, name), "i64")
        for name in ("memory", "call", "counters", "yield_core")
    )
    earlier = f.integer("sub", rounds, 1)
    work = f.load(_field(f, request, "work"), "ptr")
    f.call_with_integers(work, memory, call, 0, 1, counters, thread, yield_core, earlier)


def _post(f: Function, mailbox: str, message: int | str, release: str) -> None:
    """Put a message in a mailbox, and wake its helper if it is asleep."""
    before = f.assign(f"atomicrmw xchg ptr {mailbox}, i64 {message} acq_rel")
    with f.when(f.integer("icmp eq", before, _ASLEEP)):
        f.emit(f"call void {release}(ptr {_lock_of(f, mailbox)})")


def _write_lead(module: Module) -> None:
    """Define what the caller runs: it posts a request to the helpers, and works on it too."""
    f = Function(module, "i64 %address")
    request = f.assign("inttoptr i64 %address to ptr")
    f.assign(f"atomicrmw add ptr {_field(f, request, 'rounds')}, i64 1 release")
    threads = f.load(_field(f, request, "threads"), "i64")
    mailboxes = f.load(_field(f, request, "mailboxes"), "ptr")
    release = f.load(_field(f, request, "release_lock"), "ptr")

    def invite(thread: Index) -> None:
        mailbox = f.address(mailboxes, (thread, COUNTER_SPACING), element="i64")
        _post(f, mailbox, "%address", release)

    with f.when(f.integer("icmp sgt", threads, 1)):
        f.loop(1, threads, 1, invite)
    _call_work(f, request, 0)
    module.define(f, "lead")


def _write_serve(module: Module) -> None:
    """Define what a helper runs: it polls its mailbox, sleeps if that stays empty, and works."""
    f = Function(module, "i64 %address", "i64 %thread", "i64 %acquire")
    mailbox = f.assign("inttoptr i64 %address to ptr")
    f.fall_into("rested")

    def poll(_: Index) -> None:
        message = f.assign(f"load atomic i64, ptr {mailbox} monotonic, align 8")
        f.branch(f.integer("icmp eq", message, _EMPTY), "idle", "called")
        f.enter("idle")
        pause(f)

    f.loop(0, _POLLS_BEFORE_SLEEPING, 1, poll)
    swap = f.assign(f"cmpxchg ptr {mailbox}, i64 {_EMPTY}, i64 {_ASLEEP} acq_rel acquire")
    is_still_empty = f.assign(f"extractvalue {{i64, i1}} {swap}, 1")
    with f.when(is_still_empty):
        acquire = f.assign("inttoptr i64 %acquire to ptr")
        f.assign(f"call i32 {acquire}(ptr {_lock_of(f, mailbox)}, i32 1)")
    f.fall_into("called")
    message = f.assign(f"atomicrmw xchg ptr {mailbox}, i64 {_EMPTY} acq_rel")
    f.branch(f.integer("icmp eq", message, _STOP), "stopped", "working")
    f.enter("working")
    _call_work(f, f.assign(f"inttoptr i64 {message} to ptr"), "%thread")
    f.emit("br label %rested")
    f.enter("stopped")
    module.define(f, "serve")


def _write_stop(module: Module) -> None:
    f = Function(module, "i64 %mailbox", "i64 %release")
    mailbox = f.assign("inttoptr i64 %mailbox to ptr")
    release = f.assign("inttoptr i64 %release to ptr")
    _post(f, mailbox, _STOP, release)
    module.define(f, "stop")


@functools.cache
def _functions(target: Target) -> dict[str, Callable[..., None]]:
    module = Module(target)

    def write() -> None:
        _write_lead(module)
        _write_serve(module)
        _write_stop(module)

    library = module.library("pool", write)
    argument_counts = {"lead": 1, "serve": 3, "stop": 2}
    return {name: library.function(name, count) for name, count in argument_counts.items()}


# Python's own locks are the one kind that every system has, and they work without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_RELEASE = _address(ctypes.pythonapi.PyThread_release_lock)


class NativePool:
    """Use it from one thread at a time. Its helpers start when first needed, and end with it."""

    def __init__(self, threads: int, target: Target) -> None:
        self._functions = _functions(target)
        self._started = 1  # the caller is thread 0
        self._mailboxes = np.zeros((threads, COUNTER_SPACING), np.int64)
        self._requests: list[Any] = []  # each with what it points to, which a late helper may read

    def prepare(
        self, work: Callable[..., None], threads: int, memory: int, call: int
    ) -> Callable[[], None]:
        """Return a function that runs `work` for one step."""
        counters = np.zeros((threads + 1) * COUNTER_SPACING, np.int64)
        fields = _Request(
            work=_address(work),
            memory=memory,
            call=call,
            counters=counters.ctypes.data,
            threads=threads,
            mailboxes=self._mailboxes.ctypes.data,
            yield_core=yield_address(),
            release_lock=_RELEASE,
        )
        request = np.array(fields)
        self._requests.append((request, counters, work))
        while self._started < threads:
            self._start_helper(self._started)
            self._started += 1
        return functools.partial(self._functions["lead"], request.ctypes.data)

    def move(self, memory: int) -> None:
        """Make every prepared function work on this memory from now on."""
        for request, *_ in self._requests:
            request[_Request._fields.index("memory")] = memory

    def _start_helper(self, thread: int) -> None:
        # Neither the thread nor the finalizer may refer to `self`, or the pool would never end.
        mailbox = self._mailboxes[thread]
        functions = self._functions
        lock = mailbox[1] = _new_lock()
        _acquire(lock, 1)

        def serve(requests_to_keep_alive: list[Any]) -> None:
            functions["serve"](mailbox.ctypes.data, thread, _address(_acquire))
            _free_lock(lock)

        threading.Thread(target=serve, args=[self._requests], name="gpunn", daemon=True).start()
        stop = weakref.finalize(self, lambda: functions["stop"](mailbox.ctypes.data, _RELEASE))
        stop.atexit = False
