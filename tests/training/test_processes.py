"""Imports, threads, forks and signals."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpunn
from gpunn.files import write_atomically
from tests.helpers import ROOT, Snake, blobs, flat

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGINT")


def python(code):
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )


def job(seed):
    options = {
        "hidden": (64, 64),
        "epochs": 30,
        "threads": 2,
        "engine": "compiled",
        "device": "cpu",
    }
    return flat(gpunn.train(*blobs(1000), recipe="plain", seed=seed, **options))


def test_the_command_shows_its_help_without_pandas():
    process = python("import sys, gpunn.cli; print('pandas' in sys.modules)")
    assert process.communicate()[0] == "False\n"


def test_a_small_job_imports_nothing_heavy():
    process = python("""
import sys, gpunn
gpunn.train([[0.], [1.]], [0, 1], epochs=2).predict([[0.], [1.]])
print({"cupy", "llvmlite", "pandas", "sklearn", "scipy", "rich", "tqdm"} & set(sys.modules))""")
    assert process.communicate()[0] == "set()\n"


def test_two_threads_train_at_once():
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(job, range(4)))
    np.testing.assert_array_equal(together, [job(seed) for seed in range(4)])


@posix_only
def test_a_forked_child_trains_after_its_parent_has():
    process = python("""
import multiprocessing
from tests.training.test_processes import job
first = job(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print((pool.apply(job, [0]) == first).all())""")
    assert process.communicate(timeout=120)[0] == "True\n"


@posix_only
def test_a_signal_interrupts_one_endless_epoch():
    process = python("""
import signal, gpunn, numpy as np
from gpunn.training.progress import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
Progress.advance = lambda self, *figures: print("stepping", flush=True)
X = np.random.default_rng(0).normal(size=(2_000_000, 2))
try:
    gpunn.train(X, X[:, 0], recipe="plain", hidden=(500, 500), batch_size=8, device="cpu")
except KeyboardInterrupt as interrupt:
    print(interrupt.model.engine, interrupt.model.score(X[:99], X[:99, 0]) > 0)""")
    assert process.stdout.readline() == "stepping\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0].endswith("compiled True\n")


def test_the_eager_engine_holds_blas_to_the_threads_asked_for():
    seen = set()

    class Watcher(Snake):
        def slope(self, z, a, xp):
            if z.dtype == np.float32:  # and so not the trial on made-up rows
                seen.update(pool["num_threads"] for pool in blas.info())
            return super().slope(z, a, xp)

    blas = gpunn.backend.blas._blas()
    with blas.limit(limits=2):
        gpunn.train(*blobs(), hidden=3, epochs=1, activation=Watcher(), engine="eager", threads=1)
        assert (seen, {pool["num_threads"] for pool in blas.info()}) == ({1}, {2})


def test_the_thread_count_respects_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert gpunn.engines.threads.default_threads() == 1


@posix_only
def test_a_child_forked_while_another_thread_holds_a_lock_can_predict():
    process = python("""
import os, signal, threading, time, gpunn
from gpunn.backend import blas
from gpunn.engines.cpu import jit
from gpunn.engines import forward
from tests.helpers import curve
options = {"recipe": "tabular", "epochs": 1, "engine": "compiled"}
first, second = (gpunn.train(*curve(), **options) for _ in range(2))
def slowly(*_):
    with blas.blas_threads(1):
        with jit._llvm().ffi.lib._lock:
            has_locks.set()
            time.sleep(0.3)
    time.sleep(60)
has_locks, usual, forward.compiled_forward = threading.Event(), forward.compiled_forward, slowly
threading.Thread(target=lambda: first.predict(curve(1)[0]), daemon=True).start()
has_locks.wait()
forward.compiled_forward = usual
if not (child := os.fork()):
    signal.alarm(20)
    second.predict(curve(1)[0])
    gpunn.train(*curve(), recipe="plain", epochs=1, threads=1)
    os._exit(0)
print(os.waitpid(child, 0)[1])""")
    assert process.communicate(timeout=60)[0] == "0\n"


@posix_only
def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    writer = python(f"""
import os, time
from gpunn.files import write_atomically
os.fsync = lambda _: print(flush=True) or time.sleep(60)
write_atomically({str(tmp_path / "model")!r}, b"slow")""")
    writer.stdout.readline()
    write_atomically(tmp_path / "model", b"first")
    assert len(list(tmp_path.iterdir())) == 2
    writer.kill()
    writer.communicate()
    write_atomically(tmp_path / "model", b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"second"]


@posix_only
def test_a_fork_waits_for_another_threads_products():
    script = """
import os, threading, time, numpy as np, gpunn
inside, events = threading.Event(), []
def slow(z, xp):
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        time.sleep(0.3)
        events.append("product")
    return z
X = np.random.default_rng(0).normal(size=(50, 3))
model = gpunn.train(X, X[:, 0], recipe="plain", activation=slow, epochs=1)
threading.Thread(target=model.predict, args=[X]).start()
inside.wait()
if not os.fork():
    os._exit(len(model.predict(X)) - 50)
print(*events, "fork", os.wait()[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "product fork 0\n"
