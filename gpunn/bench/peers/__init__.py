"""Other libraries doing gpunn's workloads, each as fast as it is ordinarily written.

Each module imports its library, and has `trainer`. That takes a workload, its data and a device,
and returns a function that trains from scratch and gives back a predictor of those rows. The data
goes to the device before any clock starts. A `Learner` has the methods of `nn.Learner`, and starts
from the same parameters.
"""

from collections.abc import Callable
from typing import TypeAlias

from gpunn.backend.device import Host

Fit: TypeAlias = Callable[[], Callable[[], Host]]
