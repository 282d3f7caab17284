"""The stand-in's arrays. They refuse NumPy's, and those of another GPU."""

import operator
import types

import numpy as np

from tests.cuda.standin.runtime import Device, machine, records


def _inner(value):
    if isinstance(value, ndarray):
        if value.device.id != machine.current_device:
            raise ValueError(f"An array on GPU {value.device.id} was used on another.")
        return value._data
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    return type(value)(map(_inner, value)) if isinstance(value, list | tuple) else value


def _new(data):
    data = np.array(data, copy=True, order="K")
    if data.dtype.kind not in "biuf" or not data.dtype.isnative:
        raise ValueError(f"Unsupported dtype {data.dtype}")
    machine.allocate(data)
    return ndarray(data, machine.current_device)


def _kernel(function, what="operation"):
    def call(*args, **kwargs):
        machine.work(what)
        out = kwargs.get("out")
        with np.errstate(all="ignore"):
            result = function(*_inner(args), **{k: _inner(v) for k, v in kwargs.items()})
        return _new(result) if out is None else out

    return call


def _method(name):
    return _kernel(lambda data, *args, **kwargs: getattr(data, name)(*args, **kwargs))


def _matmul(a, b, out=None):
    if a.dtype != b.dtype or not (out is None or out.flags.c_contiguous):
        raise ValueError("This product would need a temporary array.")
    return np.matmul(a, b, out=out)


@records("cupy")
class ndarray:
    __array_ufunc__ = None

    def __new__(cls, data, device):
        array = super().__new__(cls)
        array._data, array.device = data, Device(device)
        return array

    shape = property(lambda self: self._data.shape)
    ndim = property(lambda self: self._data.ndim)
    size = property(lambda self: self._data.size)
    dtype = property(lambda self: self._data.dtype)
    T = property(lambda self: self._view(self._data.T))
    all, argmax = _method("all"), _method("argmax")
    __matmul__ = _kernel(_matmul, "cublas")

    @property
    def flags(self):
        return types.SimpleNamespace(c_contiguous=self._data.flags.c_contiguous)

    def _view(self, data):
        return ndarray(data, self.device.id) if data.base is not None else _new(data)

    def __len__(self):
        return len(self._data)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __dlpack_device__(self):
        return 2, self.device.id

    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        if any(isinstance(k, ndarray | np.ndarray) for k in keys):
            return _kernel(operator.getitem)(self, key)
        return self._view(self._data[keys if Ellipsis in keys else (*keys, ...)])

    def __setitem__(self, key, value):
        machine.work("operation")
        _inner(self)[_inner(key)] = _inner(value)

    def astype(self, dtype, order="K", copy=True):
        is_ready = self.dtype == dtype and (order == "K" or self.flags.c_contiguous)
        return self if is_ready and not copy else _method("astype")(self, dtype, order)

    def reshape(self, *shape):
        return self._view(self._data.reshape(*shape))

    def view(self, dtype):
        return self._view(self._data.view(dtype))

    def swapaxes(self, a, b):
        return self._view(self._data.swapaxes(a, b))

    def fill(self, value):
        self[...] = value

    def get(self):
        machine.work("download", self._data.nbytes)
        return self._data.copy()

    def set(self, arr):
        if type(arr) is not np.ndarray or (arr.dtype, arr.shape) != (self.dtype, self.shape):
            raise TypeError("Only a NumPy array of the same dtype and shape can be set.")
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        machine.work("upload", arr.nbytes)
        _inner(self)[...] = arr


for _name in ("add", "sub", "mul", "truediv", "mod", "pow", "and", "or", "xor", "rshift"):
    setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))
    setattr(ndarray, f"__r{_name}__", _method(f"__r{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert"):
    setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))


def _asarray(a, dtype=None):
    if isinstance(a, ndarray) and a.device.id == machine.current_device:
        return a.astype(dtype or a.dtype, copy=False)
    data = a._data if isinstance(a, ndarray) else np.asarray(a, dtype)
    machine.work("upload", data.nbytes)
    return _new(data)


def _empty(shape, dtype):
    garbage = np.nan if np.dtype(dtype).kind == "f" else 1
    return _new(np.full(shape, garbage, dtype))


def _arange(start, stop=None, step=1, dtype=None):
    return _kernel(np.arange)(start, stop, step, dtype=dtype)


_NUMPY_LIKE = """
    abs any arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil concatenate cos exp expm1
    floor invert isfinite isinf isnan left_shift log log1p max maximum min minimum ones ones_like
    power right_shift round sin sort sqrt stack sum take take_along_axis tanh where zeros zeros_like
"""
FUNCTIONS = {name: _kernel(getattr(np, name)) for name in _NUMPY_LIKE.split()} | {
    "arange": _arange,
    "asarray": _asarray,
    "ascontiguousarray": lambda a: a.astype(a.dtype, "C", copy=False),
    "empty": _empty,
    "from_dlpack": lambda x: x.exported,  # the tests' own foreign tensors
    "issubdtype": lambda a, b: np.issubdtype(a, b),
    "matmul": _kernel(_matmul, "cublas"),
}
