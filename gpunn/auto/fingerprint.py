"""Digests of a call's data and settings, which tell whether two calls ask for the same run."""

import contextlib
import functools
import hashlib
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpunn.auto.request import OPTIONS, Request
from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import to_host
from gpunn.backend.pool import Pool
from gpunn.errors import InputError
from gpunn.model import Model
from gpunn.network.network import own_parts
from gpunn.network.own import Own
from gpunn.options import is_built_in
from gpunn.tables.frames import by_position, is_frame
from gpunn.tables.intake import as_array_or_frame
from gpunn.training.checks import GivenWeights

_HASHED_CELLS = 2**20  # at a time
_DEEPEST = 6  # So many references in a row are followed from a user's function or object.


def identity_of(request: Request, X: Any, y: Any, trials: int, pool: Pool) -> dict[str, Any]:
    """What must be the same for a call to go on from another call's checkpoint."""
    data = [X, y]
    data += [getattr(request, name) for name in OPTIONS if OPTIONS[name].scope == "data"]
    if isinstance(request.validation, tuple):
        data += request.validation
    hashes = pool.gather(hashlib.sha256("".join(map(digest, data)).encode()).hexdigest())
    return {"trials": trials, "number of ranks": pool.size, "data": hashes} | settings_of(request)


def settings_of(request: Request) -> dict[str, str]:
    """Each setting as a text that is the same in every process. It has no addresses and no rows."""
    names = [name for name in OPTIONS if OPTIONS[name].scope == "setting"]
    return {name: _summary(getattr(request, name)) for name in names}


def _summary(value: Any) -> str:
    value = _unwrapped(value)
    if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
        return "a pair"
    if isinstance(value, functools.partial):
        return str(list(map(_summary, [value.func, *value.args, *value.keywords.values()])))
    if code := getattr(value, "__code__", None):  # A name is not enough, as all lambdas share one.
        constants = [constant for constant in code.co_consts if np.isscalar(constant)]
        return f"{value.__qualname__} {zlib.crc32(code.co_code)} {code.co_names} {constants}"
    if " at 0x" not in repr(value):
        return repr(value)
    numbers = {k: v for k, v in getattr(value, "__dict__", {}).items() if np.isscalar(v)}
    return f"{type(value).__qualname__}{numbers or ''}"


def _unwrapped(value: Any) -> Any:
    return value.source if isinstance(value, Own) else value


def captured_by(request: Request) -> dict[str, str]:
    """For each of the user's own functions and objects, a digest of the values that it uses.

    Two closures have the same name and code, and differ only in these.
    """
    names = "activation", "loss", "optimizer", "schedule", "metric"
    parts = {name: _unwrapped(getattr(request, name)) for name in names}
    parts["layers"] = [part.source for part in own_parts(request.layers or ())] or None
    return {
        name: hashlib.sha256("\n".join(_contents(part, _DEEPEST)).encode()).hexdigest()
        for name, part in parts.items()
        if not (part is None or isinstance(part, str) or is_built_in(type(part)))
    }


def _contents(value: Any, depth: int) -> Iterator[str]:
    """Texts that are the same in every process for equal values."""
    if value is None or np.isscalar(value):
        yield ascii(value)
    elif hasattr(value, "shape") and hasattr(value, "__len__") and not isinstance(value, type):
        with contextlib.suppress(InputError):  # It is not a table of numbers or text.
            yield digest(value if value.shape else value[None])
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_contents(item, depth - 1)) for item in value)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        for part in _parts(value) if depth else ():
            yield from _contents(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    """The values that this one refers to."""
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | range):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_captured(value)]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):  # A class has constants and methods, and so do its bases.
        members = [member for kind in value.__mro__[:-1] for member in vars(kind).items()]
        return [part for name, part in members if name == "__call__" or not name.startswith("_")]
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [getattr(value, "__dict__", None), *slots, type(value)]


def _captured(function: types.FunctionType) -> list[Any]:
    """The values in a function's closure, and of the global variables that it names."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            values.append(cell.cell_contents)
    for value in map(function.__globals__.get, _names(function.__code__)):
        is_code = isinstance(value, type | types.FunctionType)
        if not is_code or value.__module__ == function.__module__:  # A library's is skipped.
            values.append(value)
    return values


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]


def digest(data: Any) -> str:
    """A hash of the values as they were given, so that no device or thread count can change it."""
    if isinstance(data, Model):
        # The order of a network's parameters is the same whether it was trained or loaded.
        names, members = data.fitted.network.parameters, data.fitted.members
        by_member = (member.as_stored or map(member.parameters.get, names) for member in members)
        return "".join(digest(array) for arrays in by_member for array in arrays)
    if isinstance(data, GivenWeights):
        return "".join(digest(array) for layer in data.layers for array in layer)
    if data is None:
        return "none"
    table = as_array_or_frame(data, "The data")
    if is_sparse(table):
        return "".join(map(digest, (table.shape, table.data, table.indices, table.indptr)))
    hashed = hashlib.sha256(f"{table.shape} {list(getattr(table, 'columns', ()))}".encode())
    if is_frame(table) or table.dtype.kind not in "biuf":
        from pandas.util import hash_pandas_object

        dtypes = getattr(table, "dtypes", ())  # The same cells may be categories or numbers.
        hashed.update(str([(dtype.kind, dtype.name == "category") for dtype in dtypes]).encode())
        table = hash_pandas_object(table if is_frame(table) else by_position(table), index=False)
        table = table.to_numpy()
    rows = max(1, _HASHED_CELLS * len(table) // max(1, table.size))
    for start in range(0, len(table), rows):
        hashed.update(to_host(table[start : start + rows]).tobytes())
    return hashed.hexdigest()
