"""A learner's sizes, threads, memory and refusals."""

import gc
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import gpunn
from gpunn import nn
from gpunn.engines.cpu import engine, split, stepper
from tests.helpers import needed
from tests.nn.parts import Gate, softsign
from tests.nn.test_learner import IDS, RELU, SMALL, assert_close, batches, id_batches, spoiled

WIDE = nn.Sequential(nn.Dense(130), RELU, nn.Dense(130), RELU, nn.Dense(3))
STEADY = {"optimizer": gpunn.Adam(epsilon=1e-3), "clip_norm": 0.5}
((X, Y),) = batches([8])


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "gpunn"]


@pytest.mark.parametrize("splits_kernels", [False, True])
@pytest.mark.parametrize("network", [WIDE, IDS])
def test_any_number_of_rows_on_any_number_of_threads(network, splits_kernels, monkeypatch):
    monkeypatch.setattr(stepper, "_THREAD_WORK", 1)
    monkeypatch.setattr(split, "_SHARD_WORK", 1)
    if splits_kernels:

        def by_kernel(job, threads, *_, **__):
            return split.Split(job.batch, job.batch, parts=threads)

        monkeypatch.setattr(engine, "choose_split", by_kernel)
    data = (batches if network is WIDE else id_batches)([200, 1, 100, 1400, 200, 5, 1030])
    found = nn.Learner(network, data[0][0], threads=3, engine="compiled", **STEADY)
    expected = nn.Learner(network, data[0][0], engine="eager", **STEADY)
    for x, y in data:
        assert found.step(x, y) == pytest.approx(expected.step(x, y), rel=1e-10)
        for rows in x, np.tile(x, (4, 1)), x[:0]:
            np.testing.assert_allclose(found.predict(rows), expected.predict(rows), atol=1e-10)
    assert_close(found.parameters, expected.parameters)
    assert len(helpers()) >= 2


def test_three_hundred_sizes_need_only_a_few_programs():
    engine.compile_step.cache_clear()
    learner = nn.Learner(SMALL, X)
    for x, y in batches(range(1, 301)):
        learner.step(x, y)
    assert engine.compile_step.cache_info().misses <= 8


def test_two_threads_take_every_step_whole():
    ((x, y),) = batches([256])
    shared, alone = (nn.Learner(WIDE, x, threads=2) for _ in range(2))
    follower = shared.copy()

    def work(_):
        losses = []
        for rows in range(1, 60):
            losses.append(shared.step(x, y))
            assert shared.predict(x[:rows]).shape == (rows, 3)
            follower.follow(shared, 0.5), shared.follow(follower, 0)
        return losses

    with ThreadPoolExecutor(2) as pool:
        found = np.concatenate(list(pool.map(work, range(2))))
    assert sorted(found) == sorted(alone.step(x, y) for _ in found)
    assert_close(shared.parameters, alone.parameters, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' states from /proc")
def test_helpers_sleep_between_steps_and_end_with_their_learner():
    ((x, y),), others = batches([256]), set(helpers())
    learner = nn.Learner(WIDE, x, threads=2)
    learner.step(x, y)
    (helper,) = set(helpers()) - others
    time.sleep(0.2)
    clock = time.pthread_getcpuclockid(helper.ident)
    used = time.clock_gettime(clock)
    time.sleep(0.1)
    assert time.clock_gettime(clock) == used
    del learner
    gc.collect()
    helper.join(10)
    assert not helper.is_alive()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_goes_on_without_the_helpers():
    script = """
import os
from tests.nn.test_learner_on_cpu import WIDE, batches, nn
((x, y),) = batches([256])
learner = nn.Learner(WIDE, x, threads=2)
learner.step(x, y)
child = os.fork()
os.write(1, b"%a\\n" % [learner.step(x, y) for _ in range(3)])
os.wait() if child else os._exit(0)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    first, second = done.stdout.splitlines()
    assert first == second


def test_memory_stays_flat():
    learner = nn.Learner(SMALL, X)

    def run(count):
        for number in range(count):
            learner.step(X[: 1 + number % 8], Y[: 1 + number % 8]), learner.predict(X[:1])

    run(16)
    tracemalloc.start()
    run(5000)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20_000


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("cross_entropy", spoiled(np.zeros(8), 3), "3.0 at row 2.*a class, from 0 to 2"),
        ("cross_entropy", spoiled(np.zeros(8), 0.5), "0.5 at row 2"),
        ("cross_entropy", np.ones((8, 3)), "add up to 1"),
        ("binary_cross_entropy", spoiled(np.ones((8, 3)), -1), "row 2.*0 to 1"),
        ("poisson", -np.ones((8, 3)), "0 or more"),
        ("squared", np.zeros(8), "y has 1 columns"),
        (lambda output, y, xp: xp.sum(output - y), Y, "one loss for each row"),
    ],
)
def test_a_target_that_the_loss_would_misread_is_refused(loss, y, message):
    with pytest.raises(gpunn.InputError, match=message):
        nn.Learner(SMALL, X, loss=loss).step(X, y)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda _: nn.Learner(SMALL, X[0]), "shape"),
        (lambda _: nn.Learner(RELU, X), "no parameters"),
        (lambda _: nn.Learner(nn.Dense(1), X, loss="cross_entropy"), "binary_cross_entropy"),
        (lambda _: nn.Learner(SMALL, X, clip_norm=0), "clip_norm must be above 0"),
        (lambda _: nn.Learner(SMALL, X, precision="half"), "full, mixed"),
        (lambda own: setattr(own, "learning_rate", np.nan), "learning_rate must be"),
        (lambda own: setattr(own, "parameters", {}), "'0.weight'"),
        (lambda own: setattr(own, "parameters", own.parameters | {"w": X}), "no parameter 'w'"),
        (lambda own: own.follow(nn.Learner(WIDE, X), 0.5), "differ in name or shape"),
        (lambda own: own.follow(own, 2), "from 0 to 1"),
        (lambda own: own.input_gradients(X, Y[:, :2]), r"d_output must have shape \(rows, 3\)"),
        (lambda own: own.predict([[1, 2], [3]]), "array of numbers"),
    ],
)
def test_bad_arguments_are_refused(act, message):
    with pytest.raises(gpunn.InputError, match=message):
        act(nn.Learner(SMALL, X))


def test_what_cannot_be_compiled_is_learned_eagerly_from_where_it_was():
    def centred(output, y, xp):
        return xp.sum((output - y + xp.mean(y, axis=0)) ** 2, axis=1)

    with pytest.raises(gpunn.TraceError, match="sum over rows"):
        nn.Learner(SMALL, X, loss=centred, engine="compiled").step(X, Y)
    found, expected = (nn.Learner(SMALL, X, loss=centred, engine=e) for e in ("auto", "eager"))
    with pytest.warns(gpunn.GpunnWarning, match="eagerly"):
        assert found.step(X, Y) == expected.step(X, Y)
    assert found.engine == "eager"


def test_a_users_own_parts_are_passed_again(tmp_path):
    def absolute(output, y, xp):
        return xp.sum(xp.abs(output - y), axis=1)

    network = nn.Sequential(Gate(), nn.Activation(softsign), nn.Dense(3))
    learner = nn.Learner(network, X, loss=absolute)
    learner.step(X, Y)
    learner.save(path := tmp_path / "learner")
    for given, message in (
        ({}, "Gate, softsign"),
        ({"layers": network}, "loss is your own absolute"),
    ):
        with pytest.raises(gpunn.ModelFileError, match=message):
            nn.Learner.load(path, **given)
    loaded = nn.Learner.load(path, layers=network, loss=absolute)
    assert [loaded.step(X, Y) for _ in range(3)] == [learner.step(X, Y) for _ in range(3)]
    with pytest.raises(gpunn.ModelFileError, match="not a gpunn model"):
        gpunn.load(path)


def test_lists_whole_numbers_and_tensors():
    torch, learner = needed("torch"), nn.Learner(nn.Dense(1), [[1, 2]])
    assert learner.predict([[1, 2]]).dtype == np.float32
    expected = learner.copy().step([[1, 2], [3, 4]], [True, False])
    assert learner.step(torch.tensor([[1, 2], [3, 4]]), torch.tensor([1.0, 0])) == expected
    assert isinstance(learner.predict(torch.ones(3, 2)), torch.Tensor)


def test_a_number_that_has_changed_is_not_compiled_beside_the_old_one():
    factor = [1.0]
    learner = nn.Learner(SMALL, X, loss=lambda z, y, xp: factor[0] * xp.sum((z - y) ** 2, axis=1))
    learner.learning_rate = 0
    first = learner.step(X, Y)
    factor[0] = 10.0
    with pytest.raises(gpunn.InputError, match="has changed"):
        learner.step(X[:3], Y[:3])
    assert learner.copy().step(X, Y) == pytest.approx(10 * first)


@pytest.mark.parametrize(("scale", "weight"), [(1e10, None), (1, np.full(8, 1e-25))])
def test_clipping_works_at_the_edges_of_float32(scale, weight):
    x, options = np.float32(scale * X), {"optimizer": "sgd", "learning_rate": 1, "clip_norm": 0.01}
    learner = nn.Learner(nn.Dense(3, bias=False), x, **options)
    before = learner.parameters["0.weight"]
    learner.step(x, Y, weight)
    assert np.linalg.norm(learner.parameters["0.weight"] - before) == pytest.approx(0.01, rel=1e-3)


def test_any_first_layer_takes_sparse_rows_and_refuses_infinity():
    network = nn.Sequential(nn.Residual(nn.Dense(4)), nn.Dense(3))
    found, expected = (nn.Learner(network, X) for _ in range(2))
    assert found.step(scipy.sparse.csr_array(X), Y) == expected.step(X, Y)
    with pytest.raises(gpunn.InputError, match="x is inf"):
        nn.Learner([nn.Activation("tanh"), nn.Dense(3)], X).step(spoiled(X, np.inf), Y)
    with pytest.raises(AttributeError):
        found.clip_norm = 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_waits_for_another_threads_step():
    script = """
import os, signal, threading
from tests.nn.test_learner_on_cpu import WIDE, batches, nn
((x, y),) = batches([256])
learner = nn.Learner(WIDE, x)
learner.step(x, y), learner.predict(x)
def learn():
    while True:
        learner.step(x, y)
threading.Thread(target=learn, daemon=True).start()
for _ in range(5):
    if not os.fork():
        signal.alarm(10)
        os._exit(len(learner.predict(x)) - 256)
    print(os.wait()[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=99
    )
    assert done.stdout.split() == ["0"] * 5
