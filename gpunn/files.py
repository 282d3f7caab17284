"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import os
import time
import uuid
from pathlib import Path

_IS_WINDOWS = os.name == "nt"
_WAITS = 0.05, 0.2, 0.5, 1, 2  # seconds


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    if Path(path).exists() and not Path(path).is_file():  # never replace a device or a pipe
        Path(path).write_bytes(content)
        return
    destination = Path(os.path.realpath(path))
    draft = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if destination.exists() and not _IS_WINDOWS:  # where a read-only draft would stay
                draft.chmod(destination.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):  # it was moved, or never made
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
