"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

_IS_WINDOWS = os.name == "nt"
_WAITS = 0.05, 0.2, 0.5, 1, 2  # seconds


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    if Path(path).exists() and not Path(path).is_file():  # never replace a device or a pipe
        Path(path).write_bytes(content)
        return
    destination = Path(os.path.realpath(path))
    try:
        with _draft_of(destination) as draft:
            with draft.open("xb") as file:
                if destination.exists() and not _IS_WINDOWS:  # where a read-only draft would stay
                    draft.chmod(destination.stat().st_mode)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(draft, destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def _draft_of(destination: Path) -> Iterator[Path]:
    """A new name beside `destination`. Drafts of it that killed processes left are removed."""
    folder = destination.parent
    prefix = f".gpunn-{zlib.crc32(os.fsencode(destination.name)):08x}"
    draft = folder / f"{prefix}-{uuid.uuid4().hex}.tmp"
    with _writing_in(folder, leftovers=f"{prefix}-*.tmp"):
        try:
            yield draft
        finally:
            _remove(draft)


@contextlib.contextmanager
def _writing_in(folder: Path, leftovers: str) -> Iterator[None]:
    """Writers share a lock on the folder. Whoever can take it alone knows that no draft is live."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":  # it has no such lock, but refuses to remove an open file
            _remove(*folder.glob(leftovers))
        else:
            import fcntl

            with contextlib.suppress(OSError):  # some file systems have no locks
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(*folder.glob(leftovers))
                _share_lock(descriptor)
        yield


def _share_lock(descriptor: int) -> None:
    """Another writer holds it alone only for a moment. Any other program may hold it for ever."""
    import fcntl

    for seconds in _WAITS:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(seconds)


def _remove(*drafts: Path) -> None:
    for draft in drafts:
        with contextlib.suppress(OSError):  # it was moved, was never made, or is another user's
            draft.unlink()


def _replace(draft: Path, destination: Path) -> None:
    """Windows refuses while either is open, as a virus scanner may have it for a moment."""
    for seconds in _WAITS if _IS_WINDOWS else ():
        try:
            draft.replace(destination)
            return
        except PermissionError:
            time.sleep(seconds)
    draft.replace(destination)
