"""`gpunn bench --all`: the self-check, and every workload beside the peers, on each device."""

import dataclasses
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpunn.backend.selection import diagnose, require
from gpunn.bench.compare import describe_machine
from gpunn.bench.contests import OURS, Figure, lead, time_loop, time_training
from gpunn.bench.loops import LOOPS
from gpunn.bench.self_check import Check, self_check
from gpunn.bench.workloads import WORKLOADS, Workload
from gpunn.engines.cpu import jit
from gpunn.errors import GpunnWarning

# A GPU takes `wide`'s few steps in less time than the host takes to draw the first weights.
GPU_WORKLOADS = {"wide, 100 epochs": replace(WORKLOADS["wide"], epochs=100, mixed_on="gpu")}
_PEER_MODULES = "sklearn", "torch", "jax"


@dataclass
class Suite:
    machine: dict[str, str] = field(default_factory=describe_machine)
    devices: dict[str, str | None] = field(default_factory=diagnose)  # why any cannot be used
    checks: list[Check] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def run(self, devices: Sequence[str], show: Callable[[str], None]) -> None:
        """Show each result as soon as it is known. An interrupted run keeps its results so far."""
        for device, problem in self.devices.items():
            if problem:
                show(f"{device} cannot be used: {problem}")
        for device in devices:
            for check in self_check(device):
                self.checks.append(check)
                show(f"{device}, self-check of {check.job}: {check.problem or 'passed'}")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This model has learned next to", GpunnWarning)
                for contest in _contests(device):
                    figures = list(contest)
                    self.figures += figures
                    for line in summaries(figures):
                        show(line)

    @property
    def has_failed(self) -> bool:
        """Whether gpunn failed anywhere. A peer's failure, such as its absence, does not count."""
        ours = [figure for figure in self.figures if figure.library == OURS]
        return any(check.problem for check in self.checks) or any(figure.problem for figure in ours)

    def as_json(self) -> str:
        peers = {
            name: sys.modules[name].__version__ for name in _PEER_MODULES if sys.modules.get(name)
        }
        content = {
            "machine": self.machine | peers,
            "devices": self.devices,
            "checks": [check._asdict() for check in self.checks],
            "figures": list(map(dataclasses.asdict, self.figures)),
        }
        return json.dumps(content, indent=2) + "\n"


def _contests(device: str) -> Iterator[Iterator[Figure]]:
    workloads = WORKLOADS if device == "cpu" else WORKLOADS | GPU_WORKLOADS
    for name, work in workloads.items():
        yield time_training(name, work, device)
        if _is_timed_mixed(work, device):
            yield time_training(name, work, device, "mixed")
    for name, loop in LOOPS.items():
        yield time_loop(name, loop, device)


def _is_timed_mixed(work: Workload, device: str) -> bool:
    if device == "cpu":
        return work.mixed_on == "cpu" and jit.host().has_bfloat16
    return work.mixed_on == "gpu" and require(device).has_tf32


def summaries(figures: list[Figure]) -> Iterator[str]:
    """Yield a line for each kind of call in one contest."""
    for call in dict.fromkeys(figure.call for figure in figures):
        of_call = [figure for figure in figures if figure.call == call]
        first = of_call[0]
        title = [first.device, first.workload, call]
        if first.precision == "mixed":
            title.append("mixed")
        times = "; ".join(f"{figure.library} {_outcome(figure)}" for figure in of_call)
        ratio = lead(of_call)
        verdict = f". gpunn has {ratio:.2f} times the speed of the fastest other" if ratio else ""
        yield f"{', '.join(title)}: {times}{verdict}"


def _outcome(figure: Figure) -> str:
    if figure.warm is None:
        is_absent = str(figure.problem).startswith(ModuleNotFoundError.__name__)
        return "not installed" if is_absent else f"not run ({figure.problem})"
    return f"{figure.warm:.3g} s" if figure.call == "train" else f"{figure.warm * 1e6:,.1f} us"
