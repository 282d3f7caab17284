"""Sending CuPy's calls of the CUDA runtime to Python methods of the same names.

CuPy's compiled modules find each other's functions in capsules, when they are imported. Each
capsule is replaced by a C function of the same signature, since one made by ctypes cannot raise.
"""

import ctypes
import re

from tests.cuda.emulator import native

_PRELUDE = """
#include <cstddef>
#include <cstdint>
struct PyObject;
extern "C" {
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
long long PyLong_AsLongLong(PyObject*);
void Py_DecRef(PyObject*);
}
static long long number(PyObject* result, long long failure) {
    if (!result) return failure;
    const long long value = PyLong_AsLongLong(result);
    Py_DecRef(result);
    return value;
}
"""
_CYTHONS_OWN = re.compile(r"(, )?int __pyx_skip_dispatch.*|void")

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def redirect(modules, replacement):
    signatures = {
        (module, name): _name_of(capsule)
        for module in modules
        for name, capsule in module.__pyx_capi__.items()
        if hasattr(replacement, name)
    }
    source = "".join(_forwarder(name, text.decode()) for (_, name), text in signatures.items())
    library = ctypes.CDLL(native.build(_PRELUDE + source))
    for (module, name), signature in signatures.items():
        method = getattr(replacement, name)
        ctypes.py_object.in_dll(library, f"{name}_method").value = method
        module.__pyx_capi__[name] = _capsule(library[f"{name}_hook"], signature, None)
        setattr(module, name, method)
        for needed in method, signature:  # for ever, since CuPy frees its arrays during exit
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed))


def _forwarder(name, signature):
    result, parameters = re.fullmatch(r"(.*?)\((.*)\)", signature).groups()
    types = list(filter(None, _CYTHONS_OWN.sub("", parameters).split(", ")))
    declared = ", ".join(f"{kind} a{index}" for index, kind in enumerate(types))
    codes = "".join("O" if "*" in kind else "L" for kind in types)
    passed = [f"a{i}" if code == "O" else f"(long long)a{i}" for i, code in enumerate(codes)]
    arguments = ", ".join([f"{name}_method", f'"({codes})"', *passed])
    call = f"PyObject_CallFunction({arguments})"
    if "*" in result:
        result = "PyObject*"
    else:  # Cython looks for an exception when it gets this value
        call = f"number({call}, {-1 if result == 'int' else 0})"
    return f"""
        PyObject* {name}_method;
        extern "C" {result} {name}_hook({declared}) {{ return {call}; }}"""
