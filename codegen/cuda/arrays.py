"""Arrays on the card: reading them through DLPack, and the libraries that own them."""

from __future__ import annotations

import ctypes
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tir.errors import CallError
from tir.ir.dtypes import bf16
from tir.running.arrays import Array

ALIGNMENT = 16  # of every buffer, as kernels assume
ON_CARD = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged
LEGACY_STREAM, NO_WAIT = 1, -1  # as DLPack numbers streams; the driver agrees on the first
KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

Allocator = Callable[[], Any]
Glance = Callable[[Any], tuple[int, object] | None]


class Library:
    """Any producer of DLPack.

    Nothing is known of its streams or its allocator, so a call waits for its kernels.
    """

    has_streams, is_mutable = False, True

    def stream(self, device: int) -> int:
        return LEGACY_STREAM

    def plain(self, array: Any) -> Any:
        """The same memory, in a form that can be exported."""
        return array

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        """A new array on the card, or None if the library cannot make one."""
        return None


class StreamLibrary(Library, ABC):
    """One with a current stream and an allocator. shortcut.py repeats calls on its arrays."""

    has_streams = True

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        return self.allocator(shape, dtype, like)()

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Allocator:
        """Makes arrays on the card of `like`, and does not keep that alive."""

    @abstractmethod
    def plain_types(self) -> tuple[type, ...]:
        """Those that `glance` can read. A subclass may mean something else by its attributes."""

    @abstractmethod
    def glance(self, array: Any) -> tuple[int, object] | None:
        """An array's address, and all else that a call's checks depend on.

        It is None if the array must be checked at every call.
        """

    @abstractmethod
    def address(self, array: Any) -> int: ...

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tells the library that a kernel changes these, if it keeps track."""


class Torch(StreamLibrary):
    def stream(self, device: int) -> int:
        """`torch.cuda.current_stream` is the same, wrapped in an object that is slow to make."""
        return sys.modules["torch"]._C._cuda_getCurrentRawStream(device) or LEGACY_STREAM

    def plain(self, array: Any) -> Any:
        return array.detach().resolve_neg()

    def plain_types(self) -> tuple[type, ...]:
        return sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter

    def glance(self, array: Any) -> tuple[int, object] | None:
        if array.is_neg() or (array.requires_grad and sys.modules["torch"].is_grad_enabled()):
            return None
        try:
            address = array.data_ptr()
            form = array.device, array.dtype, array.shape, array.is_contiguous()
        except RuntimeError:  # it is sparse, or stands for another tensor
            return None
        return (address, form) if address else None

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Allocator:
        torch = sys.modules["torch"]
        return functools.partial(
            torch.empty, shape, dtype=getattr(torch, dtype.name), device=like.device
        )

    def mark_written(self, arrays: Sequence[Any]) -> None:
        sys.modules["torch"].autograd.graph.increment_version(arrays)


class CuPy(StreamLibrary):
    def stream(self, device: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(device).ptr or LEGACY_STREAM

    def plain_types(self) -> tuple[type, ...]:
        return (sys.modules["cupy"].ndarray,)

    def glance(self, array: Any) -> tuple[int, object] | None:
        memory = array.data
        return memory.ptr, (memory.device_id, array.dtype, array.shape, array.strides)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Allocator:
        """CuPy allocates on the current card, which need not be that of `like`."""
        cupy, device = sys.modules["cupy"], like.device

        def allocate() -> Any:
            with device:
                return cupy.empty(shape, dtype)

        return allocate


class Jax(Library):
    is_mutable = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        jax = sys.modules["jax"]
        is_narrowed = jax.dtypes.canonicalize_dtype(dtype) != dtype
        return None if is_narrowed else jax.numpy.zeros(shape, dtype, device=like.device)


OTHER = Library()
LIBRARIES = {("torch", "Tensor"): Torch(), ("cupy", "ndarray"): CuPy(), ("jax", "Array"): Jax()}


def library_of(array: Any) -> Library:
    for (module, kind), library in LIBRARIES.items():
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], kind)):
            return library
    return OTHER


def device_of(name: str, arg: Any) -> int | None:
    """The number of the card that holds an argument, if one does."""
    if not hasattr(arg, "__dlpack_device__"):
        return None
    try:
        kind, number = arg.__dlpack_device__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise CallError(f"argument {name} is not an array on one device: {error}") from None
    return int(number) if kind in ON_CARD else None


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_opened = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class DeviceArray:
    array: Any
    capsule: object  # keeps the memory
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes
    dtype: np.dtype[Any]
    is_writable: bool

    def stand_in(self) -> Array:
        """A NumPy array at the same addresses, for checks of shape and overlap.

        Reading it would crash.
        """
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (self.address or ALIGNMENT, not self.is_writable),  # NumPy refuses address 0
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)

    def fits_kernels(self) -> bool:
        """Whether kernels can use it in place: it is empty, or aligned and contiguous."""
        if 0 in self.shape:
            return True
        return self.address % ALIGNMENT == 0 and self.stand_in().flags.c_contiguous


def exported(name: str, arg: Any, stream: int) -> DeviceArray:
    """Reads an argument through DLPack. Its library makes `stream` wait until it is ready."""
    library = library_of(arg)
    try:
        array = library.plain(arg)
        capsule = array.__dlpack__(stream=stream)
        tensor = _opened(capsule, b"dltensor").contents
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise CallError(f"argument {name} cannot be read through DLPack: {error}") from None
    if tensor.kind not in KINDS or tensor.lanes != 1 or tensor.bits < 8:
        raise CallError(
            f"argument {name} has dtype {getattr(arg, 'dtype', '?')}, which no program takes"
        )
    dtype, strides = _dtype(tensor), None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.rank])
    is_copy = isinstance(library, Torch) and arg.is_neg()  # which `plain` has had to make
    address, shape = tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.rank])
    is_writable = library.is_mutable and not is_copy
    return DeviceArray(array, capsule, address, shape, strides, dtype, is_writable)


def _dtype(tensor: _DLTensor) -> np.dtype[Any]:
    kind = KINDS[tensor.kind]
    if kind == "bfloat":
        return bf16.dtype
    return np.dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
