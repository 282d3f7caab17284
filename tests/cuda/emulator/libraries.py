"""NumPy in place of the routines that come as machine code: cuBLAS's product and Thrust's sort."""

import ctypes
import sys
import types

import numpy as np

_DTYPES = {0: np.dtype("float32"), 1: np.dtype("float64")}


class Cublas(types.ModuleType):
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_PEDANTIC, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 69, 77
    CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F_PEDANTIC = 70, 71
    CUBLAS_GEMM_DEFAULT, CUBLAS_GEMM_DEFAULT_TENSOR_OP = -1, 99

    def __init__(self, machine):
        super().__init__("cublas")
        self._machine = machine

    def create(self):
        return 1

    def destroy(self, handle):
        pass

    def gemmEx(self, handle, turns_a, turns_b, m, n, k, alpha, *rest):
        a, b, out, compute = rest[0:3], rest[3:6], rest[7:10], rest[10]
        stream = self._stream()
        if stream.captured is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        left = _matrix(*a, k, m).T if turns_a else _matrix(*a, m, k)
        right = _matrix(*b, n, k).T if turns_b else _matrix(*b, k, n)
        narrow = _as_tf32 if compute == self.CUBLAS_COMPUTE_32F_FAST_TF32 else np.asarray

        @np.errstate(all="ignore")
        def multiply():
            _matrix(*out, m, n)[...] = narrow(left) @ narrow(right)

        self._machine.counts["products"] += 1
        stream.add(multiply)

    def sgeam(self, *arguments):
        self._transpose(0, *arguments)

    def dgeam(self, *arguments):
        self._transpose(1, *arguments)

    def _transpose(self, code, handle, turns_a, turns_b, m, n, alpha, a, leading, *rest):
        """All that CuPy asks of geam, to change an array's order."""
        assert turns_a
        source, out = _matrix(a, code, leading, n, m), _matrix(rest[3], code, rest[4], m, n)
        self._stream().add(lambda: np.copyto(out, source.T))

    def _stream(self):
        return self._machine.stream(sys.modules["cupy"].cuda.get_current_stream().ptr)


def argsort(machine, dtype, order, values, keys, shape, descending=False):
    assert len(shape) == 1 and not descending
    machine.deviceSynchronize()
    _array(order, np.int64, shape[0])[:] = _array(values, dtype, shape[0]).argsort(kind="stable")


def sort(machine, dtype, values, keys, shape, descending=False):
    assert not descending
    machine.deviceSynchronize()
    _array(values, dtype, int(np.prod(shape))).reshape(shape).sort()


def _array(address, dtype, size):
    return np.frombuffer(
        (ctypes.c_char * (size * np.dtype(dtype).itemsize)).from_address(address), dtype
    )


def _matrix(address, code, leading, rows, columns):
    assert leading >= rows, "cuBLAS would refuse this leading dimension"
    return _array(address, _DTYPES[code], leading * columns).reshape(columns, leading).T[:rows]


def _as_tf32(matrix):
    """With ten bits after the point, and not 23."""
    return (matrix.view(np.uint32) & 0xFFFFE000).view(np.float32)
