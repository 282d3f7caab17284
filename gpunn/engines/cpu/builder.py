"""Writing LLVM IR as text, which is several times quicker than building llvmlite's objects."""

import contextlib
import functools
import hashlib
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpunn.engines.cpu import cache, jit
from gpunn.engines.cpu.jit import Library, Processor
from gpunn.engines.integers import ceil_div
from gpunn.engines.trace.ir import Kind


@dataclass(frozen=True)
class Target:
    """A processor, and the vectors that one program uses on it."""

    processor: Processor
    itemsize: int
    lanes: int
    is_mixed: bool = False  # whether large products round their operands to bfloat16

    @property
    def real(self) -> str:
        return "float" if self.itemsize == 4 else "double"

    def vector(self, kind: Kind = "float") -> str:
        return f"<{self.lanes} x {self.element(kind)}>"

    def element(self, kind: Kind) -> str:
        return {"float": self.real, "uint": "i32", "bool": "i1"}[kind]

    def vectors(self, columns: int) -> int:
        """Count the vectors that it takes to hold this many columns."""
        return ceil_div(columns, self.lanes)

    def padded(self, columns: int) -> int:
        """Round a number of columns up to whole vectors."""
        return self.vectors(columns) * self.lanes

    @property
    def lane_bits(self) -> list[int]:
        """Each bit of a lane's number, as 1, 2, 4 and so on."""
        return [1 << power for power in range(self.lanes.bit_length() - 1)]


class Index(NamedTuple):
    """A loop variable plus a constant. Keeping them apart lets addresses share their work."""

    variable: str = "0"
    offset: int = 0

    def plus(self, more: int) -> "Index":
        return Index(self.variable, self.offset + more)


ZERO = Index()
Range: TypeAlias = tuple[int | str, int | str]  # a start and a stop: numbers, or names of values
_CALLED_FUNCTION = re.compile(r"call [^@\n]*@([\w.]+)")


class Module:
    """Named entry functions, and the kernels that they call."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}  # of functions that are not ours, by name
        self.kernels: dict[str, tuple[str, str]] = {}  # parameters and body, by a hash of them
        self._entries: list[str] = []

    def define(self, function: "Function", name: str | None = None) -> str:
        """Add a function, and return its name.

        A function with no name is a kernel. It is named by a hash of its text, so it is compiled
        only once however many layers or programs use it.
        """
        parameters = f"({', '.join(function.parameters)})"
        lines = "\n".join(function.lines)
        body = f"nounwind {{\n{lines}\nret void\n}}"
        if name is None:
            digest = hashlib.sha256(f"{self.target}{parameters}{body}".encode())
            name = f"kernel{digest.hexdigest()[:32]}"
            self.kernels[name] = parameters, body
        else:
            self._entries.append(f"define void @{name}{parameters} {body}")
        return name

    def objects(self) -> list[bytes]:
        """Compile an object file for each kernel, and one for all the named functions."""
        processor = self.target.processor
        objects = []
        for name, (parameters, body) in self.kernels.items():
            source = self._with_declarations(f"define void @{name}{parameters} {body}")
            objects.append(_compiled_kernel(source, processor))
        entries = self._with_declarations("\n".join(self._entries))
        return [*objects, jit.object_file(entries, processor)]

    def _with_declarations(self, definitions: str) -> str:
        """Declare only what the definitions call, so a kernel's source is the same everywhere."""
        known = self.declarations | {
            name: f"declare void @{name}{parameters}"
            for name, (parameters, _) in self.kernels.items()
        }
        called = sorted(known.keys() & _CALLED_FUNCTION.findall(definitions))
        return "\n".join([*(known[name] for name in called), definitions])

    def library(self, key: object, write: Callable[[], object]) -> Library:
        """Compile and link what `write` defines, or reuse code that is on disk for this `key`."""

        def compile_objects() -> list[bytes]:
            write()
            return self.objects()

        objects = cache.kept(repr((key, self.target, jit.version())), compile_objects)
        return Library(objects, self.target.processor)


# Programs have many kernels in common, so a new table compiles little more than its first layer.
_compiled_kernel = functools.lru_cache(maxsize=512)(jit.object_file)


class Function:
    """One function, as its lines are added. Values are passed around by their names, like "%v3"."""

    def __init__(self, module: Module, *parameters: str) -> None:
        self.module = module
        self.target = module.target
        self.parameters = list(parameters)
        self.lines = ["start:"]
        self.block = "start"
        self._count = 0
        self._known: dict[str, str] = {}  # the result of each pure instruction so far

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> None:
        self.lines.append(instruction)

    def assign(self, instruction: str) -> str:
        """Emit an instruction that must run each time, such as a load, and name its result."""
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `assign`, but reuse the result if the same instruction has been emitted before."""
        if instruction not in self._known:
            self._known[instruction] = self.assign(instruction)
        return self._known[instruction]

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, object]) -> str:
        types = ", ".join(kind for kind, _ in arguments)
        self.module.declarations[f"llvm.{name}"] = f"declare {result} @llvm.{name}({types})"
        listed = ", ".join(f"{kind} {value}" for kind, value in arguments)
        call = f"call {result} @llvm.{name}({listed})"
        if result != "void":
            return self.pure(call)
        self.emit(call)
        return ""

    def call(self, function: "Function", *arguments: int | str) -> None:
        kinds = (parameter.split()[0] for parameter in function.parameters)
        listed = ", ".join(f"{kind} {value}" for kind, value in zip(kinds, arguments, strict=True))
        self.emit(f"call void @{self.module.define(function)}({listed})")

    def call_with_integers(self, callee: str, *arguments: int | str) -> None:
        """Call a named function or a pointer, whose parameters are all i64."""
        listed = ", ".join(f"i64 {argument}" for argument in arguments)
        self.emit(f"call void {callee}({listed})")

    def select(self, condition: str, kind: str, if_true: int | str, if_false: int | str) -> str:
        """Choose between two values of the LLVM type `kind`, by a scalar condition."""
        return self.assign(f"select i1 {condition}, {kind} {if_true}, {kind} {if_false}")

    # Control flow

    def branch(self, condition: str, if_true: str, if_false: str) -> None:
        self.emit(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def fall_into(self, block: str) -> None:
        """End the current block with a jump to a new one."""
        self.emit(f"br label %{block}")
        self.enter(block)

    def enter(self, block: str) -> None:
        self.emit(f"{block}:")
        self.block = block

    def loop(
        self,
        start: int | str,
        stop: int | str,
        step: int,
        body: Callable[..., Sequence[str] | None],
        carried: Sequence[str] = (),
    ) -> Sequence[str]:
        """Emit `for i in range(start, stop, step): carried = body(i, *carried)`.

        The carried values are float vectors. The test comes after the body, so values made in the
        body can be used after the loop. A range whose bounds are not constants must therefore
        not be empty.
        """
        if isinstance(start, int) and isinstance(stop, int):
            if start >= stop:
                return carried
            if stop - start <= step:
                return body(ZERO.plus(start), *carried) or ()
        before = self.block
        top = self.fresh("loop")
        after = self.fresh("after")
        self.fall_into(top)
        phi_position = len(self.lines)
        counter = self.fresh()
        names = [self.fresh() for _ in carried]
        results = body(Index(counter), *names) or ()
        following = self.assign(f"add nsw i64 {counter}, {step}")

        def phi(name: str, kind: str, first: int | str, later: str) -> str:
            return f"{name} = phi {kind} [{first}, %{before}], [{later}, %{self.block}]"

        phis = [phi(counter, "i64", start, following)]
        for name, first, later in zip(names, carried, results):
            phis.append(phi(name, self.target.vector(), first, later))
        self.lines[phi_position:phi_position] = phis
        self.branch(self.assign(f"icmp slt i64 {following}, {stop}"), top, after)
        self.enter(after)
        return results

    def loop_over_bits(
        self, mask: str, body: Callable[..., Sequence[str]], carried: Sequence[str]
    ) -> list[str]:
        """Like `loop`, over the positions of a mask's set bits. The mask may be 0."""
        before = self.block
        top = self.fresh("loop")
        after = self.fresh("after")
        with self.scope():
            self.branch(self.integer("icmp ne", mask, 0), top, after)
            self.enter(top)
            phi_position = len(self.lines)
            bits = self.fresh()
            names = [self.fresh() for _ in carried]
            lowest = self.intrinsic("cttz.i64", "i64", ("i64", bits), ("i1", 1))
            results = body(Index(lowest), *names)
            other_bits = self.integer("and", bits, self.integer("sub", bits, 1))
            self.branch(self.integer("icmp ne", other_bits, 0), top, after)
        # The loop's top and its exit are reached from the same two blocks, so their phis are alike.
        phis = [
            f"phi {self.target.vector()} [{first}, %{before}], [{later}, %{top}]"
            for first, later in zip(carried, results)
        ]
        self.lines[phi_position:phi_position] = [
            f"{bits} = phi i64 [{mask}, %{before}], [{other_bits}, %{top}]",
            *(f"{name} = {phi}" for name, phi in zip(names, phis)),
        ]
        self.enter(after)
        return [self.assign(phi) for phi in phis]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enclose code that may not run, so that `pure` does not reuse its results afterwards."""
        known = dict(self._known)
        yield
        self._known = known

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then = self.fresh("then")
        after = self.fresh("after")
        self.branch(condition, then, after)
        self.enter(then)
        with self.scope():
            yield
        self.fall_into(after)

    @contextlib.contextmanager
    def share(self, stop: int, step: int, part: str, parts: int) -> Iterator[Range]:
        """Split range(0, stop, step) into `parts`, and yield the bounds of the one numbered `part`.

        The code inside runs only if that part is not empty.
        """
        if parts == 1:
            yield 0, stop
            return
        with self.share_of(ceil_div(stop, step), part, parts) as (first, last):
            end = self.integer("smin", self.integer("mul", last, step), stop)
            yield self.integer("mul", first, step), end

    @contextlib.contextmanager
    def share_of(self, count: int | str, part: str, parts: int) -> Iterator[Range]:
        """Like `share`, for range(count). The count may be known only when the code runs."""
        next_part = self.integer("add", part, 1)
        first = self.integer("udiv", self.integer("mul", part, count), parts)
        last = self.integer("udiv", self.integer("mul", next_part, count), parts)
        with self.when(self.integer("icmp slt", first, last)):
            yield first, last

    # Integers and addresses

    def integer(self, op: str, a: int | str | Index, b: int | str | Index) -> str:
        """Apply an operation or a comparison to two i64s."""
        if isinstance(a, Index):
            a = self.integer("add", a.variable, a.offset)
        if isinstance(b, Index):
            b = self.integer("add", b.variable, b.offset)
        if op in ("smin", "smax"):
            return self.intrinsic(f"{op}.i64", "i64", ("i64", a), ("i64", b))
        return self.pure(f"{op} i64 {a}, {b}")

    def as_integer(self, index: Index) -> str:
        return self.integer("add", index, 0)

    def element_address(self, base: str, index: int | Index, element: str = "") -> str:
        """Return the address of `base[index]`. The elements are floats unless a type is given."""
        index = ZERO.plus(index) if isinstance(index, int) else index
        return self.address(base, (index, 1), element=element)

    def load_element(self, base: str, index: int | Index, element: str) -> str:
        return self.load(self.element_address(base, index, element), element)

    def address(self, base: str, *terms: tuple[Index, int], element: str = "") -> str:
        """Return `base` plus each index times its stride, counted in elements."""
        element = element or self.target.real
        steps: list[int | str] = [
            self.integer("mul nsw", index.variable, stride)
            for index, stride in terms
            if index.variable != "0"
        ]
        constant = sum(index.offset * stride for index, stride in terms)
        if constant:
            steps.append(constant)
        for step in steps:
            base = self.pure(f"getelementptr inbounds {element}, ptr {base}, i64 {step}")
        return base

    # Vectors

    def load(self, address: str, kind: str = "") -> str:
        return self.assign(f"load {kind or self.target.vector()}, ptr {address}, align 4")

    def store(self, value: str, address: str, kind: str = "") -> None:
        self.emit(f"store {kind or self.target.vector()} {value}, ptr {address}, align 4")

    def broadcast(self, address: str, kind: Kind = "float") -> str:
        """Load one element into every lane."""
        return self.splat(self.load(address, self.target.element(kind)), kind)

    def splat(self, scalar: str, kind: Kind) -> str:
        vector = self.target.vector(kind)
        element = self.target.element(kind)
        first = self.pure(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        zeros = f"{self.target.vector('uint')} zeroinitializer"
        return self.pure(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def first_lane(self, vector: str) -> str:
        return self.assign(f"extractelement {self.target.vector()} {vector}, i32 0")

    def shuffle(self, a: str, b: str, lanes: Sequence[int]) -> str:
        """Pick lanes from two vectors. The lanes of `b` are numbered after those of `a`."""
        vector = self.target.vector()
        mask = self.literal(lanes, "i32")
        return self.pure(f"shufflevector {vector} {a}, {vector} {b}, <{len(lanes)} x i32> {mask}")

    def constant(self, value: float, kind: Kind = "float") -> str:
        if kind == "float":  # LLVM spells both precisions with the bits of a double
            rounded = float(np.float32(value)) if self.target.itemsize == 4 else value
            text = "0x" + struct.pack(">d", rounded).hex().upper()
        else:
            text = str(int(value))
        return self.literal([text] * self.target.lanes, self.target.element(kind))

    @staticmethod
    def literal(values: Sequence[object], element: str) -> str:
        return f"<{', '.join(f'{element} {value}' for value in values)}>"
