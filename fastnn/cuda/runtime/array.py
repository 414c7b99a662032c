"""The array that results on a GPU come in, and how other libraries take it without a copy."""

import ctypes
import functools
import math
import sys
from typing import Any, Protocol

import numpy as np

from fastnn.cuda.runtime.device import Device
from fastnn.cuda.runtime.pool import Memory

# The handles of the default streams. Both kinds wait for the legacy one, and it waits for them.
DEFAULT_STREAMS = (0, 1, 2)
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.lru_cache(1024)
def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    strides = []
    for extent in shape[::-1]:
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(strides[::-1])


def torch_stream(index: int) -> int:
    """PyTorch's current stream on a GPU, or the default one if PyTorch is not using CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    # The public call builds a Stream object, which takes as long as a launch.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw(index) if raw else torch.cuda.current_stream(index).cuda_stream


class Card(Protocol):
    """A back end, as far as its arrays and kernels need it."""

    name: str
    device: Device

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> "DeviceArray": ...
    def zeros(self, size: int, dtype: np.dtype) -> "DeviceArray": ...
    def from_host(self, array: np.ndarray) -> "DeviceArray": ...
    def to_host(self, array: "DeviceArray") -> np.ndarray: ...
    def packed(self, array: "DeviceArray", copy: bool = False) -> "DeviceArray": ...


class DeviceArray:
    """An array on a GPU. `torch.as_tensor` and `cupy.asarray` share it; `numpy()` copies it."""

    __slots__ = ("address", "backend", "dtype", "owner", "readonly", "shape", "strides")
    is_cuda = True  # as on a PyTorch tensor; it is far quicker to ask than the interface

    def __init__(
        self,
        backend: Card,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
        readonly: bool = False,
    ) -> None:
        self.backend, self.owner, self.address = backend, owner, address
        self.shape, self.dtype, self.readonly = shape, dtype, readonly
        self.strides = contiguous_strides(shape, dtype.itemsize) if strides is None else strides

    @property
    def device(self) -> str:
        return self.backend.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def form(self) -> tuple[tuple[int, ...], np.dtype, tuple[int, ...]]:
        return self.shape, self.dtype, self.strides

    @property
    def contiguous(self) -> bool:
        expected = contiguous_strides(self.shape, self.dtype.itemsize)
        if self.strides == expected or not self.size:
            return True
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected))

    @property
    def T(self) -> "DeviceArray":
        return self._view(self.address, self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: Any) -> "DeviceArray":
        """A view of another shape. Unless the array is contiguous, only axes of one may change."""
        extents = tuple(map(int, shape[0] if isinstance(shape[0], tuple | list) else shape))
        if extents.count(-1) == 1 and 0 not in extents:
            rest = self.size // -math.prod(extents)
            extents = tuple(rest if n == -1 else n for n in extents)
        if math.prod(extents) != self.size or min(extents, default=0) < 0:
            raise ValueError(f"cannot reshape an array of shape {self.shape} to {extents}")
        if self.contiguous:
            return self._view(self.address, extents, None)
        if [n for n in extents if n != 1] != [n for n in self.shape if n != 1]:
            raise ValueError(f"reshaping this view of shape {self.shape} would need a copy")
        kept = (stride for n, stride in zip(self.shape, self.strides) if n != 1)
        strides = tuple(self.dtype.itemsize if n == 1 else next(kept) for n in extents)
        return self._view(self.address, extents, strides)

    def __getitem__(self, index: Any) -> "DeviceArray":
        """A view, by integers and slices."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_basic, parts)):
            raise TypeError(f"a DeviceArray takes only integers and slices, got {index!r}")
        view = host_view(self)[parts if ... in parts else (*parts, ...)]
        offset = view.ctypes.data - int(self.address) if view.size else 0
        return self._view(self.address + offset, view.shape, view.strides)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self.backend.to_host(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray cannot reach the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles and copies as a NumPy array, which opens with no GPU."""
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The interface has no place for the taker's stream, and PyTorch ignores the one given.
        index = self.backend.device.index
        self._share_with(torch_stream(index))
        if cupy := sys.modules.get("cupy"):
            self._share_with(cupy.cuda.get_current_stream(index).ptr)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, self.readonly),
            "strides": None if self.contiguous else self.strides,
            "stream": 1,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.backend.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on {self.device}; numpy() copies it to the host")
        array = self.backend.packed(self, copy=True) if copy else self
        if stream is not None and stream != -1:
            array._share_with(stream)
        # NumPy makes the capsule, since its deleter is safe to call at any time, even at exit.
        # The device comes right after the data pointer, which is first in the struct.
        capsule = host_view(array).__dlpack__()
        place = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
        place[0], place[1] = self.__dlpack_device__()
        return capsule

    def _share_with(self, stream: int) -> None:
        if stream not in DEFAULT_STREAMS:
            self.backend.device.lead(stream)
            if isinstance(self.owner, Memory):
                self.owner.escape()

    def _view(
        self, address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None
    ) -> "DeviceArray":
        return DeviceArray(
            self.backend, self.owner, address, shape, self.dtype, strides, self.readonly
        )


def _is_basic(index: Any) -> bool:
    """Whether NumPy answers this index with a view."""
    is_integer = type(index) is int or isinstance(index, np.integer)
    return is_integer or index is None or index is ... or type(index) is slice


def host_view(array: DeviceArray) -> np.ndarray:
    """A NumPy array at the same address, for its arithmetic on strides. Reading it would crash."""
    return np.asarray(_Interface(array))


class _Interface:
    def __init__(self, array: DeviceArray) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.address or array.dtype.itemsize, False),  # NumPy refuses a null pointer
            "strides": array.strides,
        }
