"""Machine code, kept on disk for later processes. No fault of the cache is ever an error."""

import contextlib
import functools
import hashlib
import io
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from gpunn.backend.selection import environment_flag
from gpunn.files import write_atomically

_MOST_BYTES = 2**26
_OTHERS_MAY_WRITE = 0o022


def kept(key: str, compile_objects: Callable[[], list[bytes]]) -> list[bytes]:
    """A program's object files. `key` must hold all that they depend on, but for gpunn's source."""
    try:
        is_wanted = environment_flag("GPUNN_CACHE", default=True)
        name = hashlib.sha256(_source_digest() + key.encode()).hexdigest()
        path = _private_folder() / f"{name}.zip" if is_wanted else None
    except (OSError, RuntimeError):  # the latter if this user has no home folder
        path = None
    if path is None:
        return compile_objects()
    with contextlib.suppress(Exception):  # damage can raise nearly anything
        return _read(path)
    objects = compile_objects()
    with contextlib.suppress(OSError):
        write_atomically(path, _archive(path.stem, objects))
        _trim(path.parent)
    return objects


@functools.cache
def _source_digest() -> bytes:
    """Of the code that writes machine code. It can change while the version number does not."""
    engines = Path(__file__).parents[1]
    sources = sorted([*engines.glob("cpu/*.py"), *engines.glob("trace/*.py")])
    if not sources:
        raise FileNotFoundError("gpunn's source is not in a folder")
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def _private_folder() -> Path:
    """What is in it gets run, so no other user may be able to write there."""
    folder = platformdirs.user_cache_path("gpunn", appauthor=False)
    if not folder.is_absolute():  # as older releases of platformdirs give, if there is no home
        raise FileNotFoundError(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        status = folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & _OTHERS_MAY_WRITE:
            raise PermissionError(f"{folder} is not this user's alone")
    return folder


def _archive(name: str, objects: list[bytes]) -> bytes:
    """Its comment says what it should hold, and the zip format has a checksum for each part."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.comment = f"{name} {len(objects)}".encode()
        for number, code in enumerate(objects):
            archive.writestr(str(number), code)
    return content.getvalue()


def _read(path: Path) -> list[bytes]:
    with zipfile.ZipFile(path) as archive:
        name, count = archive.comment.decode().split()
        if name != path.stem or int(count) != len(archive.namelist()):
            raise zipfile.BadZipFile(path)
        objects = [archive.read(str(number)) for number in range(int(count))]
    with contextlib.suppress(OSError):
        os.utime(path)  # so that it is among the last to be removed
    return objects


def _trim(folder: Path) -> None:
    """Remove those that have gone unused for longest."""
    files, size = [(path.stat(), path) for path in folder.glob("*.zip")], 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        size += status.st_size
        if size > _MOST_BYTES:
            path.unlink(missing_ok=True)
