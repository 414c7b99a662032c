"""Kernels that Python calls as built-in functions, for paths where a microsecond counts.

Such a call takes about 20 ns, and one through ctypes or Numba's dispatcher ten times that. These
read Python's objects through its stable C API, and an array through `structs`. An
object is its address, as a word.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastnn.compiler.cpu import structs as at
from fastnn.compiler.cpu.kernel import Kernel
from fastnn.compiler.cpu.pointers import Words, advance, pointer_to
from fastnn.compiler.cpu.processor import invoke
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I64, Builder, Value
from fastnn.compiler.jit import formula

_WORD = types.int64


def _api(name: str, operands: int, result: Type = _WORD) -> Any:
    return types.ExternalFunction(name, result(*[_WORD] * operands))


_is_subtype, _flags_of = _api("PyType_IsSubtype", 2, types.intc), _api("PyType_GetFlags", 1)
_length, _item = _api("PyTuple_Size", 1), _api("PyTuple_GetItem", 2)
_integer = _api("PyLong_AsLongLongAndOverflow", 2)
_real = _api("PyFloat_AsDouble", 1, types.float64)
_hash, _pointer = _api("PyObject_Hash", 1), _api("PyLong_AsVoidPtr", 1)
_new_bytes, _hold = _api("PyBytes_FromStringAndSize", 2), _api("Py_NewRef", 1)
_content, _size = _api("PyBytes_AsString", 1), _api("PyBytes_Size", 1)
_view, _unview = _api("PyObject_GetBuffer", 3, types.intc), _api("PyBuffer_Release", 1, types.void)
_leave, _return = _api("PyEval_SaveThread", 0), _api("PyEval_RestoreThread", 1, types.void)

_IS_TUPLE = 1 << 26

# Compiled code outlives a process, so it gets the addresses of these objects in its `self`.
_KNOWN = None, True, False, np.ndarray, float, int, str
_NONE, _TRUE, _FALSE, _ARRAY, _FLOAT, _INT, _STR = range(len(_KNOWN))

MOST_AXES = 6
MOST_ITEMS = 32
_MOST_WORDS = MOST_ITEMS * (4 + 2 * MOST_AXES)  # in a description


@intrinsic(prefer_literal=True)
def _stack(_: Context, count: Type) -> Typed:
    """The address of room for a constant number of words, until the kernel returns."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        return b.ptrtoint(cgutils.alloca_once(b, ir.ArrayType(I64, count.literal_value)), I64)

    return _WORD(count), emit


@formula
def _words(address: int) -> Words:
    return pointer_to(np.int64, address)


def flattened(*values: object) -> list[Any]:
    """The values, followed by the items of each tuple among them all."""
    items = list(values)
    for item in items:
        if isinstance(item, tuple):
            items += item
    return items


@formula
def _flatten(values: Words, count: int, items: Words) -> int:
    """As `flattened`. Returns how many items there are, or -1 if there are too many."""
    for i in range(count):
        items[i] = values[i]
    i = 0
    while i < count:
        if _flags_of(_words(items[i])[at.TYPE]) & _IS_TUPLE:
            length = _length(items[i])
            if count + length > MOST_ITEMS:
                return -1
            for j in range(length):
                items[count + j] = _item(items[i], j)
            count += length
        i += 1
    return count


@formula
def _describe_array(array: Words, form: Words) -> tuple[int, int, int]:
    """Writes an array's form. Returns its length in words, and the bytes that the array spans."""
    axes, dtype = array[at.NDIM] & at.LOW_HALF, _words(array[at.DTYPE])
    form[0], form[1] = dtype[at.CODES], array[at.FLAGS] & at.ALIGNED_AND_WRITABLE | axes
    low, high = array[at.DATA], array[at.DATA] + dtype[at.ITEMSIZE]
    for axis in range(axes):
        size, stride = _words(array[at.SHAPE])[axis], _words(array[at.STRIDES])[axis]
        form[2 + 2 * axis], form[3 + 2 * axis] = size, stride
        low, high = low + min(0, (size - 1) * stride), high + max(0, (size - 1) * stride)
    return 2 + 2 * axes, low, high


@formula
def _sharing(data: Words, lows: Words, highs: Words, last: int) -> int:
    """Two bits for each earlier array: whether it overlaps the last, and starts where that does."""
    bits = 0
    for i in range(last):
        overlaps = lows[i] < highs[last] and lows[last] < highs[i]
        bits = bits << 2 | overlaps << 1 | (data[i] == data[last])
    return bits


def _describe(self: int, values: Words, count: int) -> int:
    known, start, items = _words(_content(self)), _stack(_MOST_WORDS), _words(_stack(MOST_ITEMS))
    data, lows = _words(_stack(MOST_ITEMS)), _words(_stack(MOST_ITEMS))
    highs, count = _words(_stack(MOST_ITEMS)), _flatten(values, count, items)
    length, arrays, understood = 0, 0, count >= 0
    for i in range(count):
        item, entry, words = items[i], advance(_words(start), length), 0
        entry[0] = kind = _words(item)[at.TYPE]
        if item == known[_NONE] or item == known[_TRUE] or item == known[_FALSE]:
            entry[1] = item
        elif kind == known[_FLOAT]:
            entry[1] = np.float64(_real(item)).view(np.int64)
        elif kind == known[_STR]:
            entry[1] = _hash(item)
        elif kind == known[_INT]:
            overflow = _stack(1)
            entry[1] = _integer(item, overflow)
            understood &= _words(overflow)[0] & at.LOW_HALF == 0
        elif _flags_of(kind) & _IS_TUPLE:
            entry[1] = _length(item)
        elif _is_subtype(kind, known[_ARRAY]) and _words(item)[at.NDIM] & at.LOW_HALF <= MOST_AXES:
            words, lows[arrays], highs[arrays] = _describe_array(_words(item), advance(entry, 2))
            data[arrays] = _words(item)[at.DATA]
            entry[1] = _sharing(data, lows, highs, arrays)
            arrays += 1
        else:
            understood = False
        length += 2 + words
    return _new_bytes(start, 8 * length) if understood else _hold(known[_NONE])


def _bind(self: int, values: Words, count: int) -> int:
    places, items = _words(_content(values[0])), _words(_stack(MOST_ITEMS))
    _flatten(advance(values, 1), count - 1, items)
    for i in range(0, _size(values[0]) // 8, 3):
        _words(places[i])[0] = _words(items[places[i + 1]])[at.DATA] + places[i + 2]
    return _hold(self)


@formula
def _start_of(buffer: int) -> int:
    view = _stack(16)
    _view(buffer, view, 0)
    start = _words(view)[0]
    _unview(view)
    return start


def _call(self: int, values: Words, _: int) -> int:
    function, first, second = _pointer(self), _start_of(values[0]), _start_of(values[1])
    thread = _leave()
    invoke(function, first, second)
    _return(thread)
    return _hold(self)


class _Definition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *[ctypes.py_object] * 2)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class _Builtin(Kernel):
    """`function(self, values, count)`, which returns a new reference."""

    def signature(self, dtype: np.dtype) -> Any:
        return _WORD(_WORD, types.CPointer(_WORD), _WORD)


DESCRIBE, BIND, CALL = (_Builtin(function, (), ()) for function in (_describe, _bind, _call))


def _builtin(kernel: Kernel, self: object) -> Callable[..., Any]:
    name = kernel.function.__name__.encode()
    definition = _Definition(name, kernel[np.dtype(np.int64)], _FASTCALL)
    _keep_forever(definition)  # the function reads its definition even as it is freed
    return _new_function(ctypes.addressof(definition), self, __name__)


def without_gil(function: int) -> Callable[[Any, Any], object]:
    """The kernel at an address, as a function of the two buffers that hold its records."""
    return _builtin(CALL, function)


def packed(places: Iterable[tuple[int, int, int]]) -> bytes:
    """For `bind`: where to write, the array's index in `flattened(*values)`, and an offset."""
    return np.array(list(places), np.int64).tobytes()


def describe(*values: object) -> bytes | None:
    """All that sets apart calls with these arguments, but for the data in their arrays.

    An array counts by its type, dtype, shape, strides, flags, and whether it overlaps or starts
    with another. A float, int, bool or None counts by its value, a str by its 64-bit hash, and a
    tuple by its items. The answer is None for anything else, or for too many axes or items.
    """
    known = np.array([id(thing) for thing in _KNOWN], np.int64).tobytes()
    return _replace("describe", _builtin(DESCRIBE, known))(*values)


def bind(places: bytes, *values: object) -> None:
    """Writes the addresses of arrays among `values` to the `packed` places."""
    _replace("bind", _builtin(BIND, None))(places, *values)


def _replace(name: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Importing must compile nothing, so each of the two gives way to its kernel on first use.

    Call them as `native.describe` and `native.bind`, and never import them by name.
    """
    globals()[name] = builtin
    return builtin
