"""The emulator must catch what a GPU would let through now and then, and refuse what it refuses."""

import numpy as np
import pytest

from gpunn.backend import device as backend
from tests.cuda.emulator import native
from tests.cuda.emulator.machine import KernelFaultError

pytestmark = pytest.mark.cuda_host


@pytest.fixture
def cupy(machine):
    return backend.cupy()


def launched(cupy, body, grid=(2,), block=(64,)):
    """What a kernel makes of the numbers 0 to 127."""
    source = f"""extern "C" __global__ void kernel(float* a) {{
        __shared__ float s[64];
        const int t = threadIdx.x, i = blockIdx.x * 64 + t;
        {body}
    }}"""
    array = cupy.asarray(np.arange(128, dtype=np.float32))
    cupy.RawKernel(source, "kernel")(grid, block, (array,))
    return array.get()


def test_barriers_shuffles_and_square_blocks_work(cupy):
    numbers = np.arange(128)
    found = launched(cupy, "s[t] = a[i]; __syncthreads(); a[i] = s[63 - t];")
    np.testing.assert_array_equal(found, numbers ^ 63)
    np.testing.assert_array_equal(
        launched(cupy, "a[i] = __shfl_xor_sync(~0u, a[i], 5);"), numbers ^ 5
    )
    found = launched(cupy, "a[threadIdx.y * 16 + t] = threadIdx.y;", (1,), (16, 8))
    np.testing.assert_array_equal(found, numbers // 16)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("s[t] = a[i]; a[i] = s[63 - t];", "race between threads"),
        ("a[i] = a[i ^ 1] + 1;", "race between threads"),
        ("float v = a[t]; __syncthreads(); a[i] = v + 1;", "race between blocks"),
        ("if (t == 0) a[0] = i;", "race between blocks"),
        ("if (t % 2) a[i] = __shfl_xor_sync(~0u, a[i], 1);", "misses a shuffle"),
        ("if (t == 0) *(float4*)(a + i + 1) = *(float4*)(a + i + 8);", "misaligned"),
        ("a[i + 128] = 1;", "memory that is free"),
        ("s[t + (int)a[64]] = 1; __syncthreads(); a[i] = s[t];", "out of bounds"),
    ],
)
def test_faults_are_caught(cupy, body, fault):
    with cupy.cuda.using_allocator(None), pytest.raises(KernelFaultError, match=fault):
        launched(cupy, body)


@pytest.mark.parametrize(
    ("body", "ways"),
    [
        ("s[t] = a[i]; __syncthreads(); a[i] = s[(int)a[i] & 1];", 1),
        ("s[t] = a[i]; __syncthreads(); a[i] = s[t * 2 % 64];", 2),
    ],
)
def test_bank_conflicts_are_counted(cupy, body, ways):
    native.interpreter().take_worst_conflict(1)
    launched(cupy, body)
    assert native.interpreter().take_worst_conflict(0) == ways


def test_a_stream_that_is_not_waited_for_has_not_run(cupy):
    array, stream = cupy.asarray(np.zeros(4, np.float32)), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        array += 1
    assert array.get().tolist() == [0] * 4
    stream.synchronize()
    assert array.get().tolist() == [1] * 4


def test_a_capture_runs_nothing_and_allows_no_wait_or_cublas(cupy):
    with (stream := cupy.cuda.Stream(non_blocking=True)):
        array = cupy.asarray(np.zeros((2, 2), np.float32))
        stream.begin_capture()
        array += 1
        for refused in array.get, stream.synchronize, lambda: array @ array:
            with pytest.raises(RuntimeError):
                refused()
        graph = stream.end_capture()
        assert array.get().sum() == 0
        graph.launch()
        graph.launch()
        assert array.get().sum() == 8
