"""One module of CUDA C, as it is put together: its kernels, and the memory that they share.

A launch costs more than a small task's work, so the tasks of a level share one, each with its own
range of blocks. Members lie along the grid's second axis.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources

from gpunn.engines.cuda.levels import BlasProduct, Level
from gpunn.engines.cuda.memory import Layout, variables_layout
from gpunn.engines.cuda.tasks import THREADS, Task
from gpunn.engines.trace.ir import Shape
from gpunn.errors import CompileError
from gpunn.forking import cached_property

_MOST_MEMBERS = 2**16 - 1  # CUDA's limit on a grid's second axis


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int


class Module:
    """Every kernel takes the `variables`, the `arena` for all else, and then `parameters`."""

    def __init__(
        self,
        dtype: str,
        members: int,
        variables: Mapping[str, Shape],
        parameters: str,
        declarations: str = "",
    ) -> None:
        if members > _MOST_MEMBERS:
            raise CompileError(f"At most {_MOST_MEMBERS:,} members can be compiled for CUDA.")
        self.dtype = dtype
        self.variables = variables_layout(variables, members)
        self.memory = Layout("arena", members)
        self.memory.elsewhere |= {name: self.variables.pointer(name) for name in variables}
        self._parameters = parameters
        self._declarations = declarations
        self._kernels: dict[str, str] = {}
        self.uses_blas = False

    @cached_property
    def sources(self) -> dict[str, str]:
        """A complete source for each kernel, so that they can be compiled side by side."""
        real = "float" if self.dtype == "float32" else "double"
        library = resources.files(__package__).joinpath("library.cuh").read_text("utf-8")
        start = f"typedef {real} real;\nconstexpr int THREADS = {THREADS};\n{library}\n"
        return {
            name: start + _indented(f"{self._declarations}\n{kernel}")
            for name, kernel in self._kernels.items()
        }

    def add_levels(self, kind: str, levels: Iterable[Level]) -> list[Launch | BlasProduct]:
        launches: list[Launch | BlasProduct] = []
        for level in levels:
            products = [work for work in level if isinstance(work, BlasProduct)]
            tasks = [work for work in level if isinstance(work, Task)]
            if products:
                launches += products
                self.uses_blas = True
            if tasks:
                launches.append(self.add_tasks(kind, tasks))
        return launches

    def add_tasks(self, kind: str, tasks: list[Task]) -> Launch:
        ends = list(itertools.accumulate(task.blocks for task in tasks))
        branches = " else ".join(
            f"""if (blockIdx.x < {end}) {{
                const int block = blockIdx.x - {end - task.blocks}, thread = threadIdx.x;
                {task.code}
            }}"""
            for task, end in zip(tasks, ends)
        )
        return self.add_kernel(kind, ends[-1], max(task.shared for task in tasks), branches)

    def add_kernel(self, kind: str, blocks: int, shared: int, body: str) -> Launch:
        # Threads pass values through the arena. With __restrict__, a load could pass a barrier.
        name = f"{kind}{len(self._kernels) + 1}"
        self._kernels[name] = f"""
            extern "C" __global__ void __launch_bounds__(THREADS, 1)
            {name}(real* __restrict__ variables, real* arena, {self._parameters}) {{
                __shared__ __align__(16) real shared[{max(1, shared)}];
                const size_t member = blockIdx.y;
                {body}
            }}"""
        return Launch(name, blocks)


def _indented(source: str) -> str:
    """Lay the pieces out by their braces, for whoever reads a compiler's error."""
    lines = []
    depth = 0
    for line in filter(None, map(str.strip, source.splitlines())):
        indent = depth - 1 if line.startswith("}") else depth
        lines.append("    " * indent + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"
