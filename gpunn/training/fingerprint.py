"""Digests of a call's data and settings, which tell whether two calls ask for the same run."""

import contextlib
import functools
import hashlib
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpunn.backend.arrays import is_sparse
from gpunn.backend.device import to_host
from gpunn.errors import InputError
from gpunn.model import Model
from gpunn.network.network import own_parts
from gpunn.network.own import Own
from gpunn.options import is_built_in
from gpunn.tables.frames import by_position, is_frame
from gpunn.tables.intake import as_array_or_frame
from gpunn.training.checks import GivenWeights
from gpunn.training.config import OPTIONS, Config

_HASHED_CELLS = 2**20  # at a time
_DEEPEST = 6  # references to follow from a user's function or object


def settings_of(config: Config) -> dict[str, str]:
    """The same in every process for the same settings: no addresses, and no rows."""
    return {n: _summary(getattr(config, n)) for n in OPTIONS if OPTIONS[n].scope == "setting"}


def _summary(value: Any) -> str:
    value = value.source if isinstance(value, Own) else value
    if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
        return "a pair"
    if isinstance(value, functools.partial):
        return str(list(map(_summary, [value.func, *value.args, *value.keywords.values()])))
    if code := getattr(value, "__code__", None):  # two lambdas have the same name
        constants = [constant for constant in code.co_consts if np.isscalar(constant)]
        return f"{value.__qualname__} {zlib.crc32(code.co_code)} {code.co_names} {constants}"
    if " at 0x" not in repr(value):
        return repr(value)
    numbers = {k: v for k, v in getattr(value, "__dict__", {}).items() if np.isscalar(v)}
    return f"{type(value).__qualname__}{numbers or ''}"


def captured_by(config: Config) -> dict[str, str]:
    """For each of the user's own functions and objects, a digest of the values that it uses.

    Two closures have the same name and code, and differ only in these.
    """
    names = "activation", "loss", "optimizer", "schedule", "metric"
    parts = {name: getattr(config, name) for name in names}
    parts = {name: p.source if isinstance(p, Own) else p for name, p in parts.items()}
    parts["layers"] = [part.source for part in own_parts(config.layers or ())] or None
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
        with contextlib.suppress(InputError):  # it is no table of numbers or text
            yield digest(value if value.shape else value[None])
    elif isinstance(value, set | frozenset):
        yield from sorted(" ".join(_contents(item, depth - 1)) for item in value)
    else:
        yield getattr(value, "__qualname__", type(value).__qualname__)
        for part in _parts(value) if depth else ():
            yield from _contents(part, depth - 1)


def _parts(value: Any) -> list[Any]:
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
    if isinstance(value, type):  # its constants and methods, and those of its bases
        members = (vars(kind).items() for kind in value.__mro__[:-1])
        return [v for own in members for n, v in own if n == "__call__" or not n.startswith("_")]
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [getattr(value, "__dict__", None), *slots, type(value)]


def _captured(function: types.FunctionType) -> list[Any]:
    """Its closure, and the global variables that it names."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable is not yet assigned
            values.append(cell.cell_contents)
    for value in map(function.__globals__.get, _names(function.__code__)):
        is_code = isinstance(value, type | types.FunctionType)
        if not is_code or value.__module__ == function.__module__:  # libraries go by their names
            values.append(value)
    return values


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for own in inner for name in _names(own))]


def digest(data: Any) -> str:
    """Of the values as they were given, which no device or thread count can round."""
    if isinstance(data, Model):
        # The order of a network's parameters is the same whether it was trained or loaded.
        names, members = data.fitted.network.parameters, data.fitted.members
        each = (own.as_stored or map(own.parameters.get, names) for own in members)
        return "".join(digest(array) for arrays in each for array in arrays)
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

        dtypes = getattr(table, "dtypes", ())  # the same cells may be categories, or numbers
        hashed.update(str([(dtype.kind, dtype.name == "category") for dtype in dtypes]).encode())
        table = hash_pandas_object(table if is_frame(table) else by_position(table), index=False)
        table = table.to_numpy()
    rows = max(1, _HASHED_CELLS * len(table) // max(1, table.size))
    for start in range(0, len(table), rows):
        hashed.update(to_host(table[start : start + rows]).tobytes())
    return hashed.hexdigest()
