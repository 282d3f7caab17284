"""Writing a file so that a failure leaves the old one whole."""

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    destination = Path(os.path.realpath(path))
    if destination.exists() and not destination.is_file():  # never replace a device or a pipe
        destination.write_bytes(content)
        return
    draft = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if destination.exists():
                draft.chmod(destination.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
