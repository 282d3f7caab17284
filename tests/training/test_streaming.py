import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import gpunn
from gpunn.backend.pool import ALONE
from gpunn.training import source
from gpunn.training.order import Batches, RowOrder
from tests.helpers import blobs, flat
from tests.model.tables import mixed


def mapped(tmp_path, X):
    np.save(tmp_path / "X.npy", X)
    return np.load(tmp_path / "X.npy", mmap_mode="r")


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("recipe", ["plain", "tabular"])
def test_blocks_give_the_same_bits_as_memory(tmp_path, monkeypatch, recipe):
    X, y = blobs(1000)
    options = {"recipe": recipe, "hidden": 8, "epochs": 2, "members": 2, "engine": "compiled"}
    expected = flat(gpunn.train(X, y, batch_size=30, validation=0.2, **options))
    monkeypatch.setattr(source, "_SMALL_BYTES", 0)
    monkeypatch.setattr(source, "BLOCK_BYTES", 4000)
    for table in mapped(tmp_path, X), scipy.sparse.csc_array(X):
        found = gpunn.train(table, y, batch_size=30, validation=0.2, **options)
        np.testing.assert_array_equal(flat(found), expected)


def test_a_file_sorted_by_class_trains_without_being_loaded(tmp_path, monkeypatch):
    X, y = blobs(60_000, 200)
    X, y = mapped(tmp_path, X[np.argsort(y)]), np.sort(y)
    monkeypatch.setattr(source, "BLOCK_BYTES", 2**21)
    monkeypatch.setattr(source, "_LARGE_FILE_BYTES", 2**24)
    options = {"recipe": "plain", "hidden": 4, "epochs": 1, "engine": "eager"}
    model, peak = peak_bytes(lambda: gpunn.train(X, y, **options))
    assert peak < X.nbytes / 6
    assert model.score(X, y) > 0.99


def test_runs_cover_every_row_and_mix_the_whole_file_into_each_batch():
    rows = np.arange(200_000, dtype=np.int32)
    config = mock.Mock(shuffle=True, seed=0, row_order=None)
    order = RowOrder(config, [rows], Batches(1000, 200, 0), ALONE, 50).deal(0, 1)[0]
    np.testing.assert_array_equal(np.sort(order, axis=None), rows)
    assert np.abs((order < 100_000).mean(axis=1) - 0.5).max() < 0.2
    assert len(np.unique(order[:100] // 50)) <= 1024


def test_float32_rows_are_not_copied():
    X, y = blobs(50_000, 100)
    X = X.astype(np.float32)
    options = {"recipe": "plain", "hidden": 4, "epochs": 1, "engine": "eager"}
    assert peak_bytes(lambda: gpunn.train(X, y, **options))[1] < X.nbytes / 4


def test_a_frame_too_large_to_hold_encoded_gives_the_same_bits(monkeypatch):
    X, y = mixed(1000)
    options = {"hidden": 8, "epochs": 2, "members": 2, "engine": "compiled"}
    expected = flat(gpunn.train(X, y, **options))
    monkeypatch.setattr(source, "_SMALL_BYTES", 0)
    monkeypatch.setattr(source, "_room", lambda *arguments: 0)
    monkeypatch.setattr(source, "BLOCK_BYTES", 200_000)
    np.testing.assert_array_equal(flat(gpunn.train(X, y, **options)), expected)
