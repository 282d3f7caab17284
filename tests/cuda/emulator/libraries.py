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
        a, b, out = ((*rest[at : at + 3], 0) for at in (0, 3, 7))
        self.gemmStridedBatchedEx(
            handle, turns_a, turns_b, m, n, k, 1, *a, *b, 0, *out, 1, *rest[10:]
        )

    def gemmStridedBatchedEx(self, handle, *arguments):
        if (stream := self._stream()).captured is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        _multiply(self._machine, stream, *arguments)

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


class CublasLibrary:
    """The shared library itself, as ctypes calls it. Unlike CuPy, it allows capture."""

    def __init__(self, machine):
        self._machine, self._stream, self._has_workspace = machine, None, False

    def cublasCreate_v2(self, handle):
        return 0

    def cublasSetStream_v2(self, handle, stream):
        self._stream, self._has_workspace = self._machine.stream(stream.value), False

    def cublasSetWorkspace_v2(self, handle, address, size):
        self._has_workspace = address.value % 256 == 0

    def cublasGemmStridedBatchedEx(self, handle, *arguments):
        plain = [getattr(getattr(own, "contents", own), "value", own) for own in arguments]
        assert self._has_workspace and (plain[5], plain[14]) == (1, 0)
        _multiply(self._machine, self._stream, *plain)


def _multiply(machine, stream, turns_a, turns_b, m, n, k, alpha, *rest):
    a, b, out, (count, compute, _) = rest[0:4], rest[4:8], rest[9:13], rest[13:]
    narrow = _as_tf32 if compute == Cublas.CUBLAS_COMPUTE_32F_FAST_TF32 else np.asarray

    def nth(index, address, code, leading, stride, *shape):
        return _matrix(address + index * stride * _DTYPES[code].itemsize, code, leading, *shape)

    @np.errstate(all="ignore")
    def multiply():
        for index in range(count):
            left = nth(index, *a, k, m).T if turns_a else nth(index, *a, m, k)
            right = nth(index, *b, n, k).T if turns_b else nth(index, *b, k, n)
            nth(index, *out, m, n)[...] = narrow(left) @ narrow(right)

    machine.counts["products"] += 1
    stream.add(multiply)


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
