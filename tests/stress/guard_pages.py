"""An allocator for NumPy under which a step outside any array is a segmentation fault.

Each array gets a mapping of its own, and lies flush against an unreadable page at its start or its
end. New memory is NaN, and freed memory is unmapped. That covers the caller's arrays and all that
fastnn allocates: results, copies, parameters, workspaces and the threads' scratch.
"""

import contextlib
import ctypes
import functools
import mmap

import numba
import numpy as np
import pytest
from numba import types

from fastnn import replay
from fastnn.compiler.cpu import pointers
from fastnn.cpu.runtime import recycling, team

SIDES = ["start", "end"]
_PAGE = mmap.PAGESIZE
_MOST_POISON = 1 << 24  # bytes: tests of huge arrays count on pages that are never touched
_MAP, _NONE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_WORD = types.intp


def _from_libc(name, count):
    kind = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * count)
    return kind((name, ctypes.CDLL(None)))


_mmap, _munmap = _from_libc("mmap", 6), _from_libc("munmap", 2)
_mprotect, _memset = _from_libc("mprotect", 3), _from_libc("memset", 3)
_memcpy = _from_libc("memcpy", 3)


@numba.njit
def _header(data):
    """A mapping is a page that holds its size and the array's, a guard, the data and a guard."""
    start = data - data % _PAGE - 2 * _PAGE
    return start, pointers.pointer_to(np.int64, start)


@numba.njit
def _new(at_end, size):
    room = -(-max(size, 1) // _PAGE) * _PAGE
    start = _mmap(0, room + 3 * _PAGE, _NONE, _MAP, -1, 0)
    if start == -1 or _mprotect(start, _PAGE, _READ_WRITE):
        return 0
    if _mprotect(start + 2 * _PAGE, room, _READ_WRITE):
        return 0
    data = start + 2 * _PAGE + (room - max(size, 1)) * at_end
    _, sizes = _header(data)
    sizes[0], sizes[1] = room + 3 * _PAGE, size
    return data


def _malloc(at_end, size):
    data = _new(at_end, size)
    _memset(data, 0xFF, min(size, _MOST_POISON) if data else 0)
    return data


def _calloc(at_end, count, size):
    return _new(at_end, count * size)


def _realloc(at_end, old, size):
    data = _new(at_end, size)
    if data and old:
        start, sizes = _header(old)
        _memcpy(data, old, min(size, sizes[1]))
        _munmap(start, sizes[0])
    return data


def _free(at_end, data, size):
    if data:
        start, sizes = _header(data)
        _munmap(start, sizes[0])
    return 0


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`. Each function's first argument is `at_end`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("at_end", ctypes.c_ssize_t),
        ("functions", ctypes.c_void_p * 4),
    )


def _python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _capsules():
    """A handler for each side. Arrays may outlive this module, so none of it is ever freed."""
    functions = [
        numba.cfunc(_WORD(*[_WORD] * function.__code__.co_argcount))(function)
        for function in (_malloc, _calloc, _realloc, _free)
    ]
    addresses, name = tuple(function.address for function in functions), b"mem_handler"
    handlers = [_Handler(b"guard pages", 1, side == "end", addresses) for side in SIDES]
    _python_api("Py_IncRef", None, ctypes.py_object)((functions, handlers, name))
    new = _python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    return {side: new(ctypes.byref(each), name, None) for side, each in zip(SIDES, handlers)}


@functools.cache
def _set_handler():
    """`PyDataMem_SetHandler`, which is entry 304 in NumPy's C API. It returns the old handler."""
    entries = ctypes.POINTER(ctypes.c_void_p)
    table = _python_api("PyCapsule_GetPointer", entries, ctypes.py_object, ctypes.c_char_p)
    api = table(np._core._multiarray_umath._ARRAY_API, None)
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(api[304])


@contextlib.contextmanager
def _allocating(side):
    """For this thread only."""
    before = _set_handler()(_capsules()[side])
    try:
        yield
    finally:
        _set_handler()(before)


@contextlib.contextmanager
def guarded(side):
    """Guards this thread's new arrays, and fastnn's buffers in any thread."""

    def exact_zeros(size, dtype):
        with _allocating(side):
            return np.zeros(size, dtype)

    # `aligned_zeros` has slack at both ends. Many modules hold it, so it is changed in place.
    code = (lambda size, dtype: _exact_zeros(size, dtype)).__code__  # noqa: F821
    with _allocating(side), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pointers, "_exact_zeros", exact_zeros, raising=False)
        patch.setattr(pointers.aligned_zeros, "__code__", code)
        patch.setattr(recycling, "_MOST_BYTES", 0)  # its blocks have slack too
        patch.setattr(team, "_caller", team._Caller())
        patch.setattr(team, "_team", team._Team())
        replay.idle.cache_clear()
        try:
            yield
        finally:
            team._team.close()
            replay.idle.cache_clear()
