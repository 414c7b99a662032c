"""Where NumPy keeps an array's fields, for the code that reads them. Importing this checks them."""

import ctypes

import numpy as np

# Places in an object, in words: its type, an array's fields, and a dtype's.
HEAD = object.__basicsize__ // 8
TYPE = HEAD - 1
DATA, NDIM, SHAPE, STRIDES, _, DTYPE, FLAGS = range(HEAD, HEAD + 7)
CODES, ITEMSIZE = HEAD + 1, HEAD + 3  # the first starts with the dtype's kind and its character
ALIGNED_AND_WRITABLE, LOW_HALF = 0x500, (1 << 32) - 1


def check_layout() -> None:
    def words(address: int) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * (FLAGS + 1)).from_address(address)

    sample = np.zeros((3, 5), np.float32)[:, 1:]
    array, dtype = words(id(sample)), words(id(sample.dtype))
    fields = array[TYPE], array[DATA], array[NDIM] & LOW_HALF, array[DTYPE], dtype[ITEMSIZE]
    # Pointers are followed only once the fields around them are known to be right.
    if not (
        fields == (id(np.ndarray), sample.ctypes.data, 2, id(sample.dtype), 4)
        and array[FLAGS] & ALIGNED_AND_WRITABLE == ALIGNED_AND_WRITABLE
        and dtype[CODES].to_bytes(8, "little", signed=True).startswith(b"ff")
        and (*words(array[SHAPE])[:2], *words(array[STRIDES])[:2]) == (3, 4, 20, 4)
    ):
        raise ImportError(
            f"fastnn does not know how NumPy {np.__version__} lays out its arrays here; "
            "it needs a 64-bit Python, and perhaps a newer fastnn or an older NumPy"
        )


check_layout()
