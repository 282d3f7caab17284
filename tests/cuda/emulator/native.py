"""Building and loading the emulator's C++."""

import ctypes
import functools
import getpass
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
CACHE = Path(tempfile.gettempdir(), f"gpunn-emulator-{getpass.getuser()}")


class Launch(ctypes.Structure):
    """As in block.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("code", "constants", "parameters")),
        *((name, ctypes.c_void_p) for name in ("heap", "owners", "history")),
        *((name, ctypes.c_int64) for name in ("heap_bytes", "shared_bytes", "local_bytes")),
        *((name, ctypes.c_int64) for name in ("constant_count", "register_count", "device")),
        *((name, ctypes.c_int64 * 3) for name in ("grid", "block")),
    )


def build(source):
    """The path of a shared library."""
    headers = "".join(path.read_text() for path in sorted(FOLDER.glob("*.h")))
    path = CACHE / f"{hashlib.sha256((source + headers).encode()).hexdigest()}.so"
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")  # other test processes may be building it too
        flags = ["-std=c++17", "-O1", "-fwrapv", "-frounding-math", "-ffp-contract=off"]
        command = ["g++", *flags, "-shared", "-fPIC", f"-I{FOLDER}", "-xc++", "-", "-o", own]
        subprocess.run(command, input=source, text=True, check=True)
        own.replace(path)
    return path


@functools.cache
def interpreter():
    """It keeps the GIL, since it runs one kernel at a time."""
    library = ctypes.PyDLL(build((FOLDER / "block.cpp").read_text()))
    library.run_kernel.restype = ctypes.c_char_p
    return library
