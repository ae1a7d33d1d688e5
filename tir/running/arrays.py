"""The caller's NumPy, PyTorch and JAX arrays as NumPy arrays over the same memory, and back."""

import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tir.errors import CallError
from tir.ir.dtypes import bf16, from_numpy

Array = np.ndarray[Any, Any]
ARRAY_CLASSES = {"torch": "Tensor", "jax": "Array"}  # by library


class View(NamedTuple):
    array: Array
    is_writable: bool  # whether the caller would see what a kernel writes, and allows it


def library_of(arg: Any) -> str | None:
    """PyTorch's or JAX's module name, or None. Only a library that is loaded can have made it."""
    for library, class_name in ARRAY_CLASSES.items():
        if library in sys.modules and isinstance(arg, getattr(sys.modules[library], class_name)):
            return library
    return None


def library_among(args: Iterable[Any]) -> str | None:
    """That of the first argument that has one. Outputs are given as its arrays."""
    return next(filter(None, map(library_of, args)), None)


def view_of(name: str, arg: Any) -> View:
    if isinstance(arg, np.ma.MaskedArray):
        raise CallError(
            f"argument {name} is a masked array, and a kernel would ignore the mask; pass"
            f" {name}.filled(...)"
        )
    if isinstance(arg, np.ndarray | np.generic):
        return View(np.asarray(arg), isinstance(arg, np.ndarray) and arg.flags.writeable)
    if not hasattr(arg, "__dlpack__"):
        raise CallError(
            f"argument {name} must be a NumPy, PyTorch or JAX array, not a {type(arg).__name__}"
        )
    try:
        match library_of(arg):
            case "torch":
                return _view_of_torch(arg)
            case "jax":
                return _view_of_jax(arg)
        array = np.from_dlpack(arg)
        return View(array, array.flags.writeable)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise CallError(
            f"argument {name} is not an array in this machine's main memory: {error}"
        ) from None


def _view_of_torch(tensor: Any) -> View:
    torch = sys.modules["torch"]
    is_copied = tensor.is_neg()  # a lazily negated tensor has other numbers in its memory
    tensor = tensor.detach().resolve_neg()
    if str(tensor.dtype) == "torch.bfloat16":
        # NumPy's DLPack has no bf16, so the bits travel as integers.
        array = np.from_dlpack(tensor.view(torch.int16)).view(bf16.dtype)
    else:
        array = np.from_dlpack(tensor)
    return View(array, is_writable=not is_copied)


def _view_of_jax(array: Any) -> View:
    is_bf16 = array.dtype.name == bf16.numpy_name
    return View(np.asarray(array) if is_bf16 else np.from_dlpack(array), is_writable=False)


def to_library(array: Array, library: str | None) -> Any:
    """A new output as an array of the library that the inputs came from."""
    if library is None or library_of(array):
        return array
    module = sys.modules[library]
    if library == "jax":
        # By default, JAX would cut 64-bit elements down to 32 without a word.
        settings = module if hasattr(module, "enable_x64") else module.experimental
        with settings.enable_x64(True):
            return module.device_put(array)
    if from_numpy(array.dtype) is bf16:
        return module.from_numpy(array.view(np.int16)).view(module.bfloat16)
    return module.from_numpy(array)


def allocator(like: Array, library: str | None, is_all_written: bool) -> Callable[[], Any]:
    """Makes outputs like this one. For JAX, whose arrays cannot be written, they are NumPy's."""
    if library != "torch":
        return functools.partial(np.empty if is_all_written else np.zeros, like.shape, like.dtype)
    torch = sys.modules["torch"]
    # PyTorch takes longer to read a shape and a type than to copy them from a tensor.
    pattern = to_library(np.empty((), like.dtype), library).expand(like.shape)
    return functools.partial(torch.empty_like if is_all_written else torch.zeros_like, pattern)


def first_overlap(arrays: Mapping[str, Array], outputs: Collection[str]) -> tuple[str, str] | None:
    """An output, and another array that may share memory with it."""
    neighbours = _neighbours(arrays)
    for name, array in arrays.items():
        if name not in outputs:
            continue
        for other in neighbours[name]:
            if other != name and _may_overlap(array, arrays[other]):
                return name, other
    return None


def _neighbours(arrays: Mapping[str, Array]) -> dict[str, list[str]]:
    """For each array, those in the same unbroken run of addresses. Only they can overlap it."""
    spans = {name: np.lib.array_utils.byte_bounds(array) for name, array in arrays.items()}
    runs: dict[str, list[str]] = {}
    run: list[str] = []
    end_of_run = -math.inf
    for name in sorted(spans, key=spans.__getitem__):
        start, end = spans[name]
        if start >= end_of_run:
            run = []
        end_of_run = max(end_of_run, end)
        runs[name] = run
    for name in arrays:  # so that each run is in the order of the arguments
        runs[name].append(name)
    return runs


def _may_overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may share memory. None do if each stride clears all the smaller ones."""
    if array.size == 0:
        return False
    dimensions = zip(map(abs, array.strides), array.shape, strict=True)
    span = array.itemsize
    for stride, extent in sorted(dimensions):
        if extent > 1 and stride < span:
            return True
        span += stride * (extent - 1)
    return False
