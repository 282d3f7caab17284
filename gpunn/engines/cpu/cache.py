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

_MOST_BYTES = 2**26  # beyond this, the files that have gone unused for longest are removed
_OTHERS_MAY_WRITE = 0o022  # the permission bits for the group and for everyone else


def kept(key: str, compile_objects: Callable[[], list[bytes]]) -> list[bytes]:
    """Read a program's object files from the cache, or else compile and store them.

    `key` must describe all that they depend on, except for gpunn's own source.
    """
    path = _path_for(key)
    if path is None:
        return compile_objects()
    with contextlib.suppress(Exception):  # a damaged file can raise nearly anything
        return _read(path)
    objects = compile_objects()
    with contextlib.suppress(OSError):
        write_atomically(path, _archive(path.stem, objects))
        _trim(path.parent)
    return objects


def _path_for(key: str) -> Path | None:
    """Return None if the cache is turned off, or cannot be used."""
    if not environment_flag("GPUNN_CACHE", default=True):
        return None
    try:
        name = hashlib.sha256(_source_digest() + key.encode()).hexdigest()
        return _private_folder() / f"{name}.zip"
    except (OSError, RuntimeError):  # the latter means that this user has no home folder
        return None


@functools.cache
def _source_digest() -> bytes:
    """Hash the code generator's source, which can change while the version number does not."""
    engines = Path(__file__).parents[1]
    patterns = "cpu/*.py", "trace/*.py", "integers.py"
    sources = sorted(source for pattern in patterns for source in engines.glob(pattern))
    if not sources:
        raise FileNotFoundError("gpunn's source is not in a folder")
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def _private_folder() -> Path:
    """Return the cache's folder. Its contents get run, so no other user may write to it."""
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
    """Zip the objects. Each has a checksum, and the archive's comment says what it should hold."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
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
    """Keep the most recently used files, up to _MOST_BYTES in all."""
    files = [(path.stat(), path) for path in folder.glob("*.zip")]
    files.sort(key=lambda file: file[0].st_mtime, reverse=True)
    size = 0
    for status, path in files:
        size += status.st_size
        if size > _MOST_BYTES:
            path.unlink(missing_ok=True)
