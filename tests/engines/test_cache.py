"""Machine code that is kept on disk."""

import os
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gpunn
from gpunn.engines.cpu import builder, cache, jit, program
from tests.helpers import blobs, flat


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUNN_CACHE")
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "kept")
    return tmp_path / "kept"


def as_if_in_a_new_process(**options):
    """The weights, and whether anything was compiled for them."""
    program.compile_step.cache_clear()
    options = {"recipe": "plain", "hidden": 21, "epochs": 2, "engine": "compiled"} | options
    with mock.patch.object(
        builder.Module, "objects", autospec=True, side_effect=builder.Module.objects
    ) as objects:
        return flat(gpunn.train(*blobs(), **options)).tolist(), objects.called


def test_a_later_process_compiles_nothing_and_gets_the_same_bits(folder):
    weights, has_compiled = as_if_in_a_new_process()
    assert has_compiled and as_if_in_a_new_process() == (weights, False)


def test_code_is_not_reused_for_another_job_processor_or_release(folder, monkeypatch):
    as_if_in_a_new_process()
    for other in {"hidden": 22}, {"activation": "tanh"}, {"batch_size": 199}, {"dtype": "float64"}:
        assert as_if_in_a_new_process(**other)[1]
    processor = replace(jit.host(), l2_bytes=jit.host().l2_bytes // 2)
    changes = (jit, "host", processor), (jit, "version", "0"), (cache, "_source_digest", b"0")
    for module, name, value in changes:
        monkeypatch.setattr(module, name, mock.Mock(return_value=value))
        assert as_if_in_a_new_process()[1]


def test_a_damaged_file_is_never_run_and_is_replaced(folder):
    objects = [b"one object", b"and another"]
    cache.kept("key", lambda: objects)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    with mock.patch("os.fsync"):
        for content in b"", whole[:-9], whole[50:], cache._archive("other", [b"x"]), *flipped:
            path.write_bytes(content)
            assert cache.kept("key", lambda: objects) == objects
            assert cache.kept("key", list) == objects


def test_a_cache_that_cannot_be_written_is_no_error(folder, monkeypatch):
    folder.write_text("a file is in the way")
    weights, _ = as_if_in_a_new_process()
    folder.unlink()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left on device")))
    assert as_if_in_a_new_process() == (weights, True) and not list(folder.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_folder_that_others_may_write_to_is_not_read(folder):
    cache.kept("key", lambda: [b"planted"])
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert cache.kept("key", lambda: [b"ours"]) == [b"ours"]


def test_the_longest_unused_files_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 3500)
    for age, key in enumerate("abcad"):
        cache.kept(key, lambda: [np.random.default_rng(0).bytes(900)])
        for path in folder.iterdir():  # the clock may be too coarse to tell them apart
            os.utime(path, (0, min(age, path.stat().st_mtime)))
    assert len(list(folder.iterdir())) == 3
    assert all(cache.kept(key, list) for key in "acd")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such database of users")
def test_a_user_with_no_home_folder_can_compile(monkeypatch):
    for name in "GPUNN_CACHE", "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    assert as_if_in_a_new_process()[1] and not os.path.exists("~")


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("GPUNN_CACHE", "0")
    monkeypatch.setattr(cache, "_source_digest", lambda: pytest.fail("the source was read"))
    as_if_in_a_new_process()
    assert not folder.exists()
