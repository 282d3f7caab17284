"""Threads that help with one short native call after another, and sleep in between.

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

from gpunn.engines.cpu.builder import ZERO, Function, Index, Module, Target
from gpunn.engines.cpu.runtime import COUNTER_SPACING, yield_address

# What a helper's mailbox may hold, other than an order's address.
_EMPTY, _ASLEEP, _STOP = 0, 1, 2
_LOOKS_BEFORE_SLEEPING = 400  # about as long as going to sleep takes


class _Order(NamedTuple):
    """One function that a team may be asked to run, as int64s in memory."""

    work: int  # as `write_worker` defines it
    memory: int
    call: int
    counters: int
    threads: int
    mailboxes: int  # one for each thread, with a lock after it that the thread sleeps on
    offer_core: int
    release: int
    rounds: int = 0  # how often it has been started


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _field(f: Function, order: str, name: str) -> str:
    return f.address(order, (ZERO.plus(_Order._fields.index(name)), 1), element="i64")


def _lock_of(f: Function, mailbox: str) -> str:
    return f.load(f.address(mailbox, (ZERO.plus(1), 1), element="i64"), "ptr")


def _take_part(f: Function, order: str, thread: int | str) -> None:
    rounds = f.get(f"load atomic i64, ptr {_field(f, order, 'rounds')} acquire, align 8")
    memory, call, counters, offer_core = (
        f.load(_field(f, order, name), "i64")
        for name in ("memory", "call", "counters", "offer_core")
    )
    arguments = memory, call, 0, 1, counters, thread, offer_core, f.integer("sub", rounds, 1)
    work = f.load(_field(f, order, "work"), "ptr")
    f.do(f"call void {work}({', '.join(f'i64 {argument}' for argument in arguments)})")


def _post(f: Function, mailbox: str, message: int | str, release: str) -> None:
    before = f.get(f"atomicrmw xchg ptr {mailbox}, i64 {message} acq_rel")
    with f.when(f.integer("icmp eq", before, _ASLEEP)):
        f.do(f"call void {release}(ptr {_lock_of(f, mailbox)})")


def _write_lead(module: Module) -> None:
    f = Function(module, "i64 %address")
    order = f.get("inttoptr i64 %address to ptr")
    f.get(f"atomicrmw add ptr {_field(f, order, 'rounds')}, i64 1 release")
    threads = f.load(_field(f, order, "threads"), "i64")
    mailboxes, release = (f.load(_field(f, order, n), "ptr") for n in ("mailboxes", "release"))

    def invite(thread: Index) -> None:
        mailbox = f.address(mailboxes, (thread, COUNTER_SPACING), element="i64")
        _post(f, mailbox, "%address", release)

    with f.when(f.integer("icmp sgt", threads, 1)):
        f.loop(1, threads, 1, invite)
    _take_part(f, order, 0)
    module.define(f, "lead")


def _write_serve(module: Module) -> None:
    f = Function(module, "i64 %address", "i64 %thread", "i64 %acquire")
    mailbox = f.get("inttoptr i64 %address to ptr")
    f.do("br label %rested")
    f.enter("rested")

    def look(_: Index) -> None:
        message = f.get(f"load atomic i64, ptr {mailbox} monotonic, align 8")
        f.do(f"br i1 {f.integer('icmp eq', message, _EMPTY)}, label %idle, label %called")
        f.enter("idle")
        if f.target.processor.is_x86:
            f.intrinsic("x86.sse2.pause", "void")

    f.loop(0, _LOOKS_BEFORE_SLEEPING, 1, look)
    swap = f.get(f"cmpxchg ptr {mailbox}, i64 {_EMPTY}, i64 {_ASLEEP} acq_rel acquire")
    with f.when(f.get(f"extractvalue {{i64, i1}} {swap}, 1")):
        acquire = f.get("inttoptr i64 %acquire to ptr")
        f.get(f"call i32 {acquire}(ptr {_lock_of(f, mailbox)}, i32 1)")
    f.do("br label %called")
    f.enter("called")
    message = f.get(f"atomicrmw xchg ptr {mailbox}, i64 {_EMPTY} acq_rel")
    f.do(f"br i1 {f.integer('icmp eq', message, _STOP)}, label %stopped, label %working")
    f.enter("working")
    _take_part(f, f.get(f"inttoptr i64 {message} to ptr"), "%thread")
    f.do("br label %rested")
    f.enter("stopped")
    module.define(f, "serve")


def _write_team(module: Module) -> None:
    _write_lead(module)
    _write_serve(module)
    f = Function(module, "i64 %mailbox", "i64 %release")
    mailbox, release = (f.get(f"inttoptr i64 %{name} to ptr") for name in ("mailbox", "release"))
    _post(f, mailbox, _STOP, release)
    module.define(f, "stop")


@functools.cache
def _functions(target: Target) -> dict[str, Callable[..., None]]:
    module = Module(target)
    library = module.library("team", lambda: _write_team(module))
    return {
        n: library.function(n, count) for n, count in {"lead": 1, "serve": 3, "stop": 2}.items()
    }


# Python's own locks are the one kind that every system has, and they work without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_RELEASE = _address(ctypes.pythonapi.PyThread_release_lock)


class Team:
    """Use it from one thread at a time. Its helpers start when first needed, and end with it."""

    def __init__(self, threads: int, target: Target) -> None:
        self._functions, self._started = _functions(target), 1
        self._mailboxes = np.zeros((threads, COUNTER_SPACING), np.int64)
        self._orders: list[Any] = []  # with all that a late helper may yet read

    def prepare(
        self, work: Callable[..., None], threads: int, memory: int, call: int
    ) -> Callable[[], None]:
        """A function that runs `work` for one step."""
        counters = np.zeros((threads + 1) * COUNTER_SPACING, np.int64)
        places = counters.ctypes.data, threads, self._mailboxes.ctypes.data
        order = np.array(_Order(_address(work), memory, call, *places, yield_address(), _RELEASE))
        self._orders.append((order, counters, work))
        while self._started < threads:
            self._start_helper(self._started)
            self._started += 1
        return functools.partial(self._functions["lead"], order.ctypes.data)

    def move(self, memory: int) -> None:
        """From now on, every function works on this memory."""
        for order, *_ in self._orders:
            order[_Order._fields.index("memory")] = memory

    def _start_helper(self, thread: int) -> None:
        mailbox, functions, orders = self._mailboxes[thread], self._functions, self._orders
        lock = mailbox[1] = _new_lock()
        _acquire(lock, 1)

        def serve(*kept: Any) -> None:
            functions["serve"](mailbox.ctypes.data, thread, _address(_acquire))
            _free_lock(lock)

        threading.Thread(target=serve, args=[orders], name="gpunn", daemon=True).start()
        stop = weakref.finalize(self, lambda: functions["stop"](mailbox.ctypes.data, _RELEASE))
        stop.atexit = False
