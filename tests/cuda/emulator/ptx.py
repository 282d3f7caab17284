"""PTX, as the table of instructions that block.cpp runs.

Every operand becomes a register's number: constants and addresses of symbols get registers too.
"""

import ctypes
import functools
import re
from collections import ChainMap

import numpy as np

from tests.cuda.emulator import native

# In the order that block.cpp fills them in. The last takes what is thrown away.
_SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"]
_SPECIAL += ["%laneid", "_"]
_SPACES = {"global": 0, "const": 0, "shared": 1, "local": 2, "param": 3}  # as in memory.h
_ROUNDINGS = {"rm": 1, "rmi": 1, "rp": 2, "rpi": 2, "rz": 3, "rzi": 3}  # as in block.cpp
_HINTS = {"rn", "rni", "approx", "full", "ftz", "nc", "volatile", "uni", "sync", "cta", "aligned"}
_UNNAMED = _HINTS | {"v2", "v4", *_SPACES, *_ROUNDINGS}
_MOST_OPERANDS = 6

_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\((?P<result>[^)]*)\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)"
    r"[^{;]*\{(?P<body>.*?)\n\}\s*(?=\.visible|\.entry|\.func|\.weak|\.file|\.section|\Z)",
    re.DOTALL,
)
_TABLE = re.compile(r"\.(?:global|const) \.align \d+ \.b8 (\w+)\[(\d+)\](?: = \{(.*?)\})?")
_DECLARATION = re.compile(r"\.(shared|local|param)\b.*?\.[a-z](\d+)\b.*?([\w$]+)(?:\[(\d+)\])?$")
_LABEL = re.compile(r"([\w$]+):(?!:)")


class Module:
    def __init__(self, text, place):
        """`place` puts some bytes on the device, and returns their address."""
        text = re.sub(r"//.*", "", text.rstrip("\0"))
        self.functions = {match["name"]: match for match in _FUNCTION.finditer(text)}
        self.tables = {
            name: place(bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0"))
            for name, size, values in _TABLE.findall(text)
        }
        self.kernel = functools.cache(lambda name: Kernel(self, name))


class Kernel:
    def __init__(self, module, name):
        self._module, self._sizes = module, dict.fromkeys(_SPACES, 0)
        self._registers = {name: index for index, name in enumerate(_SPECIAL)}
        self._rows, self._labels, self._jumps, self.lines = [], {}, [], []
        function, symbols = module.functions[name], {}
        self._parameters = [
            self._declare(text, symbols, "param") for text in _listed(function["parameters"])
        ]
        tables = {name: ("global", address) for name, address in module.tables.items()}
        self._add_function(function, ChainMap(symbols, tables))
        self._add("exit", "the end")
        for row, label in self._jumps:
            row[6] = self._labels[label]

        self.code = np.array(self._rows, np.int32)
        constants = [(i, value) for value, i in self._registers.items() if isinstance(value, int)]
        self.constants = np.array(constants, np.uint64)
        self.register_count = len(self._registers)
        self.shared_bytes, self.local_bytes = self._sizes["shared"], self._sizes["local"]

    def packed(self, pointers):
        """The arguments of a launch, from an array of pointers to them."""
        packed = np.zeros(self._sizes["param"], np.uint8)
        pointers = (ctypes.c_void_p * len(self._parameters)).from_address(pointers)
        for pointer, (offset, size) in zip(pointers, self._parameters):
            ctypes.memmove(packed.ctypes.data + offset, pointer, size)
        return packed

    def _declare(self, text, symbols, parameters_in="local"):
        space, bits, name, count = _DECLARATION.match(text).groups()
        space = parameters_in if space == "param" else space
        offset, size = self._sizes[space], int(bits) // 8 * int(count or 1)
        symbols[name] = space, offset
        self._sizes[space] += -(-size // 16) * 16
        return offset, size

    def _add_function(self, function, symbols):
        """Each call is written out in place, with registers and labels of its own."""
        scope = object()
        for statement in _LABEL.sub(r"\1:;", function["body"]).split(";"):
            text = " ".join(statement.split()).lstrip("{} ")
            if text.endswith(":"):
                self._labels[scope, text[:-1]] = len(self._rows)
            elif text.startswith((".shared", ".local", ".param")):
                self._declare(text, symbols)
            elif text.startswith("call"):
                self._add_call(text, symbols)
            elif text and not text.startswith("."):
                self._add_instruction(text, symbols, scope)
        self._labels[scope, "return"] = len(self._rows)

    def _add_call(self, text, symbols):
        result, name, given = re.match(r"call\S* (?:\((\w+)\), ?)?(\w+), ?\((.*)\)", text).groups()
        function = self._module.functions[name]
        declared = _listed(f"{function['result'] or ''},{function['parameters']}")
        own = {
            _DECLARATION.match(declaration)[3]: symbols[argument]
            for declaration, argument in zip(declared, _listed(f"{result or ''},{given}"))
        }
        self._add_function(function, symbols.new_child(own))

    def _add_instruction(self, text, symbols, scope):
        negation, guard, opcode, rest = re.match(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
        words = [word for word in opcode.split(".") if "::" not in word]
        name = ".".join(word for word in words if word not in _UNNAMED)
        fields = {
            "guard": self._register(guard, symbols, scope) if guard else -1,
            "is_negated": bool(negation),
            "rounding": max(_ROUNDINGS.get(word, 0) for word in words),
            "space": max(_SPACES.get(word, 0) for word in words),
        }
        if name in ("bra", "ret"):
            self._jumps.append((self._add("bra", text, **fields), (scope, rest or "return")))
            return
        if address := re.search(r"\[([^\]+]+)\+?(-?\d+)?\]", rest):  # it goes first
            rest, fields["offset"] = f"{address[1]},{rest.replace(address[0], '')}", address[2] or 0
            if address[1] in symbols:
                fields["space"] = _SPACES[symbols[address[1]][0]]
        elif name.startswith("mov") and "{" in rest:
            name = name.replace("mov", "unpack" if rest.startswith("{") else "pack")
        elif name.startswith("shfl"):  # nothing that is run asks whether a lane was in range
            rest = re.sub(r"\|[^,]+", "", rest)
        elif name.startswith("cvt.") and {"rni", "rmi", "rpi", "rzi"} & set(words):
            name = name.replace("cvt", "round")
        operands = [self._register(o, symbols, scope) for o in re.findall(r"[^\s,{}]+", rest)]
        self._add(name, text, operands, **fields)

    def _add(
        self, name, text, operands=(), guard=-1, is_negated=False, rounding=0, space=0, offset=0
    ):
        """A row is block.h's Instruction."""
        row = [_operation(name), guard, is_negated, rounding, space, len(operands), int(offset)]
        self._rows.append([*row, *operands, *[0] * (_MOST_OPERANDS - len(operands))])
        self.lines.append(text)
        return self._rows[-1]

    def _register(self, operand, symbols, scope):
        if operand in _SPECIAL:
            key = operand
        elif operand[:2].lower() in ("0f", "0d"):  # a float's bits
            key = int(operand[2:], 16)
        elif operand[0] in "-0123456789":
            key = int(operand.rstrip("U"), 0) % 2**64
        elif operand[0] != "%" and operand in symbols:
            key = symbols[operand][1]
        else:
            assert "|" not in operand and "!" not in operand, f"{operand} is not emulated"
            key = scope, operand
        return self._registers.setdefault(key, len(self._registers))


@functools.cache
def _operation(name):
    return native.interpreter().find_operation(name.encode())


def _listed(text):
    return [item.strip() for item in text.split(",") if item.strip()]
