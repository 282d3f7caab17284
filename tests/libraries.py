"""The array libraries that the maths runs on, as the fixture `lib`."""

from dataclasses import dataclass

import numpy as np
import pytest
from array_api_compat import array_namespace

from gpunn.backend import device as backend
from tests.helpers import needed


@dataclass
class Library:
    xp: object
    device: object = None

    def put(self, array):
        return self.xp.asarray(np.array(array), device=self.device)

    def get(self, array):
        if backend.device_of(array) != backend.CPU:
            return array.get()
        if self.device is None:
            assert array_namespace(array) is array_namespace(self.put([0.0]))
            return np.asarray(array)
        assert array.device == self.device
        return np.asarray(array.to_device(self.xp.Device("CPU_DEVICE")))


ON_CUDA = [
    pytest.param("gpu", marks=pytest.mark.gpu),
    pytest.param("emulated", marks=pytest.mark.cuda_host),
]


@pytest.fixture(params=["numpy", "strict", "torch", "jax", *ON_CUDA])
def lib(request):
    if request.param == "torch":
        yield Library(needed("array_api_compat.torch"))
        return
    if request.param == "jax":
        with needed("jax").enable_x64(True):
            yield Library(needed("jax.numpy"))
        return
    if request.param == "emulated":
        request.getfixturevalue("machine")
    if request.param != "strict":
        yield Library(backend.Device(None if request.param == "numpy" else 0).xp)
        return
    import array_api_strict as strict

    with strict.ArrayAPIStrictFlags(boolean_indexing=False, data_dependent_shapes=False):
        yield Library(strict, strict.Device("device1"))
