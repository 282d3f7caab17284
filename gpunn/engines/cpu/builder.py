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
from gpunn.engines.trace.ir import Kind


@dataclass(frozen=True)
class Target:
    """A processor, and the vectors that one program uses on it."""

    processor: Processor
    itemsize: int
    lanes: int
    is_mixed: bool = False  # large products round their operands to bfloat16

    @property
    def real(self) -> str:
        return "float" if self.itemsize == 4 else "double"

    def vector(self, kind: Kind = "float") -> str:
        return f"<{self.lanes} x {self.element(kind)}>"

    def element(self, kind: Kind) -> str:
        return {"float": self.real, "uint": "i32", "bool": "i1"}[kind]

    def vectors(self, columns: int) -> int:
        return -(-columns // self.lanes)


class Index(NamedTuple):
    """A loop variable plus a constant. Keeping them apart lets addresses share their work."""

    variable: str = "0"
    offset: int = 0

    def plus(self, more: int) -> "Index":
        return Index(self.variable, self.offset + more)


ZERO = Index()
Range: TypeAlias = tuple[int | str, int | str]


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}  # of functions that are not ours, by name
        self.kernels: dict[str, tuple[str, str]] = {}  # parameters and body, by a hash of them
        self._entries: list[str] = []

    def define(self, function: "Function", name: str | None = None) -> str:
        """Add a function and return its name. Unnamed ones are kernels, which are named by their
        text, so that one that many layers or programs have is compiled once."""
        parameters, lines = f"({', '.join(function.parameters)})", "\n".join(function.lines)
        body = f"nounwind {{\n{lines}\nret void\n}}"
        if name is None:
            digest = hashlib.sha256(f"{self.target}{parameters}{body}".encode())
            self.kernels[name := f"kernel{digest.hexdigest()[:32]}"] = parameters, body
        else:
            self._entries.append(f"define void @{name}{parameters} {body}")
        return name

    def objects(self) -> list[bytes]:
        """An object file for each kernel, and one for all the named functions."""
        definitions = [f"define void @{name}{' '.join(own)}" for name, own in self.kernels.items()]
        kernels = [
            _compiled_kernel(self._source(text), self.target.processor) for text in definitions
        ]
        return [
            *kernels,
            jit.object_file(self._source("\n".join(self._entries)), self.target.processor),
        ]

    def _source(self, definitions: str) -> str:
        """With declarations of just what they call, so that it is the same in every module."""
        known = self.declarations | {
            name: f"declare void @{name}{head}" for name, (head, _) in self.kernels.items()
        }
        called = sorted(known.keys() & re.findall(r"call [^@\n]*@([\w.]+)", definitions))
        return "\n".join([*map(known.__getitem__, called), definitions])

    def library(self, key: object, write: Callable[[], object]) -> Library:
        """`write` defines the functions. It is not called if code for this `key` has been kept."""

        def compile_objects() -> list[bytes]:
            write()
            return self.objects()

        objects = cache.kept(repr((key, self.target, jit.version())), compile_objects)
        return Library(objects, self.target.processor)


# Programs have many kernels in common, so a new table compiles little more than its first layer.
_compiled_kernel = functools.lru_cache(maxsize=512)(jit.object_file)


class Function:
    def __init__(self, module: Module, *parameters: str) -> None:
        self.module, self.target = module, module.target
        self.parameters = list(parameters)
        self.lines = ["start:"]
        self.block = "start"
        self._count = 0
        self._known: dict[str, str] = {}

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def get(self, instruction: str) -> str:
        """The result of an instruction that must run each time, such as a load."""
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """The result of an instruction that need not be repeated."""
        if instruction not in self._known:
            self._known[instruction] = self.get(instruction)
        return self._known[instruction]

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, object]) -> str:
        types = ", ".join(kind for kind, _ in arguments)
        self.module.declarations[f"llvm.{name}"] = f"declare {result} @llvm.{name}({types})"
        call = f"call {result} @llvm.{name}({', '.join(f'{t} {v}' for t, v in arguments)})"
        if result != "void":
            return self.pure(call)
        self.do(call)
        return ""

    def call(self, function: "Function", *arguments: int | str) -> None:
        kinds = (parameter.split()[0] for parameter in function.parameters)
        listed = ", ".join(f"{kind} {value}" for kind, value in zip(kinds, arguments, strict=True))
        self.do(f"call void @{self.module.define(function)}({listed})")

    # Control flow

    def enter(self, block: str) -> None:
        self.do(f"{block}:")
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

        The carried values are float vectors. With bounds that are not constants, the range must
        not be empty: values made in a body are then known after it.
        """
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return (body(Index("0", start), *carried) or ()) if start < stop else carried
        before, top, after = self.block, self.fresh("loop"), self.fresh("after")
        self.do(f"br label %{top}")
        self.enter(top)
        place, names = len(self.lines), [self.fresh() for _ in range(len(carried) + 1)]
        results = body(Index(names[0]), *names[1:]) or ()
        following = self.get(f"add nsw i64 {names[0]}, {step}")
        types = ["i64", *[self.target.vector()] * len(carried)]
        self.lines[place:place] = [
            f"{name} = phi {kind} [{first}, %{before}], [{later}, %{self.block}]"
            for name, kind, first, later in zip(
                names, types, [start, *carried], [following, *results]
            )
        ]
        more = self.get(f"icmp slt i64 {following}, {stop}")
        self.do(f"br i1 {more}, label %{top}, label %{after}")
        self.enter(after)
        return results

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may not run, so that no later code uses its results."""
        known = dict(self._known)
        yield
        self._known = known

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self.enter(then)
        with self.scope():
            yield
        self.do(f"br label %{after}")
        self.enter(after)

    @contextlib.contextmanager
    def share(self, stop: int, step: int, part: str, parts: int) -> Iterator[Range]:
        """One part's share of range(0, stop, step). What is written inside runs if it has any."""
        if parts == 1:
            yield 0, stop
            return
        with self.share_of(-(-stop // step), part, parts) as (first, last):
            end = self.integer("smin", self.integer("mul", last, step), stop)
            yield self.integer("mul", first, step), end

    @contextlib.contextmanager
    def share_of(self, count: int | str, part: str, parts: int) -> Iterator[Range]:
        """The same, of a count that may be known only when the code runs."""
        first, last = (
            self.integer("udiv", self.integer("mul", own, count), parts)
            for own in (part, self.integer("add", part, 1))
        )
        with self.when(self.integer("icmp slt", first, last)):
            yield first, last

    # Integers and addresses

    def integer(self, op: str, a: int | str | Index, b: int | str | Index) -> str:
        a, b = (self.integer("add", *x) if isinstance(x, Index) else x for x in (a, b))
        if op in ("smin", "smax"):
            return self.intrinsic(f"{op}.i64", "i64", ("i64", a), ("i64", b))
        return self.pure(f"{op} i64 {a}, {b}")

    def address(self, base: str, *terms: tuple[Index, int], element: str = "") -> str:
        """`base` moved on by each index times its stride, counted in elements."""
        element = element or self.target.real
        steps = [self.integer("mul nsw", i.variable, n) for i, n in terms if i.variable != "0"]
        constant = sum(index.offset * stride for index, stride in terms)
        for step in [*steps, constant] if constant else steps:
            base = self.pure(f"getelementptr inbounds {element}, ptr {base}, i64 {step}")
        return base

    # Vectors

    def load(self, address: str, kind: str = "") -> str:
        return self.get(f"load {kind or self.target.vector()}, ptr {address}, align 4")

    def store(self, value: str, address: str, kind: str = "") -> None:
        self.do(f"store {kind or self.target.vector()} {value}, ptr {address}, align 4")

    def broadcast(self, address: str, kind: Kind = "float") -> str:
        """One element from memory, in every lane."""
        return self.splat(self.load(address, self.target.element(kind)), kind)

    def splat(self, scalar: str, kind: Kind) -> str:
        vector, element = self.target.vector(kind), self.target.element(kind)
        first = self.pure(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        zeros = f"{self.target.vector('uint')} zeroinitializer"
        return self.pure(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def shuffle(self, a: str, b: str, lanes: Sequence[int]) -> str:
        vector, mask = self.target.vector(), self.literal(lanes, "i32")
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
