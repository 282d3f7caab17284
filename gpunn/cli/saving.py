"""Saving a model, somewhere else if need be: training may have taken hours."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from gpunn.cli.terminal import say
from gpunn.model import Model


def save(model: Model, output: Path | None, source: Path, what: str = "the model") -> bool:
    """Return whether the model went to `output`. If not, try a new file named after `source`."""
    if output:
        try:
            model.save(output)
        except OSError as error:
            say(f"Error: Cannot write {output}: {error.strerror}.", "red")
        else:
            say(f"Saved {what} to {output}")
            return True
    for folder in Path(), Path(tempfile.gettempdir()):
        names = (folder / f"{source.stem}-rescued-{n}.safetensors" for n in itertools.count(1))
        with contextlib.suppress(OSError):
            path = next(name for name in names if not name.exists())
            model.save(path)
            say(f"Saved {what} to {path}")
            return False
    say(f"Error: Cannot save {what} in this folder or the temporary one either.", "red")
    return False
