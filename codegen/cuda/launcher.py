"""One call's work on a stream: its memory, and the card's side of host.h."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_void_p
from typing import Any

from tir.codegen.cuda import driver
from tir.errors import CallError
from tir.running.arrays import Array

ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a load only moves bits
SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
TENSOR_MAP_BYTES = 128


class Launcher:
    """Memory from `allocate` is freed on leaving the `with`, in the stream's order."""

    def __init__(self, functions: Mapping[str, Any], stream: int) -> None:
        self.functions, self.stream = list(functions.items()), stream
        self.allocations: list[int] = []
        self.failure: BaseException | None = None

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            for address in self.allocations:
                driver.call("cuMemFreeAsync", address, self.stream)
        except CallError:
            if error is None:  # else this one only echoes it
                raise

    def allocate(self, size: int) -> int:
        if not size:
            return 0
        address = int(driver.call("cuMemAllocAsync", size, self.stream))
        self.allocations.append(address)
        return address

    def upload(self, address: int, array: Array) -> None:
        if array.size:
            driver.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: Array, address: int) -> None:
        if array.size:
            driver.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def zero(self, address: int, size: int) -> None:
        if size:
            driver.call("cuMemsetD8Async", address, 0, size, self.stream)

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self.stream)

    def serve(self, host_code: Callable[[], int]) -> int:
        """Runs a module's host code, whose calls of host.h come here, and returns its status."""
        _running.launcher = self
        try:
            status = host_code()
        finally:
            _running.launcher = None
        if self.failure:
            raise self.failure
        return status

    # The methods from here on are the functions of host.h.

    def tir_launch(
        self, kernel: int, grid: Any, block: Any, shared_bytes: int, args: int | None
    ) -> None:
        name, function = self.functions[kernel]
        shape = *grid[:3], *block[:3], shared_bytes
        try:
            driver.call("cuLaunchKernel", function, *shape, self.stream, args or 0, 0)
        except (CallError, OverflowError) as error:
            raise CallError(
                f"kernel {name}, with {grid[:3]} blocks of {block[:3]} threads"
                f" and {shared_bytes} bytes of shared memory: {error}"
            ) from None

    def tir_tensor_map(
        self,
        to: int,
        data: int | None,
        element_bytes: int,
        rank: int,
        extents: Any,
        strides: Any,
        box: Any,
        swizzle: int,
    ) -> None:
        api, extents, strides = driver.api(), extents[:rank], strides[1:rank]
        if 0 in extents:  # which the driver refuses; a single zero loads the same
            data = self.allocate(16)
            self.zero(data, 16)
            extents, strides = [1] * rank, [16] * (rank - 1)
        made = driver.call(
            "cuTensorMapEncodeTiled",
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{ELEMENTS[element_bytes]}"),
            rank,
            data,
            [api.cuuint64_t(extent) for extent in extents],
            [api.cuuint64_t(stride) for stride in strides],
            [api.cuuint32_t(side) for side in box[:rank]],
            [api.cuuint32_t(1)] * rank,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{SWIZZLES[swizzle]}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(to, made.getPtr(), TENSOR_MAP_BYTES)

    def tir_upload(self, address: int, source: int, size: int) -> None:
        if size:
            driver.call("cuMemcpyHtoDAsync", address, source, size, self.stream)

    def tir_clear_fault(self, address: int) -> None:
        self.zero(address, ctypes.sizeof(c_int))

    def tir_read_fault(self, address: int) -> int:
        fault = c_int()
        driver.call(
            "cuMemcpyDtoHAsync", ctypes.addressof(fault), address, ctypes.sizeof(fault), self.stream
        )
        self.wait()
        return fault.value


_running = threading.local()  # its `launcher` serves the host code that this thread runs


def _hook(name: str, *parameters: Any) -> Any:
    """A C function that calls the running launcher's method, unless an earlier one has failed."""

    def hook(*args: Any) -> int:
        launcher = _running.launcher
        if launcher.failure:
            return 0
        try:
            return getattr(launcher, name)(*args) or 0
        except BaseException as error:  # it cannot pass through C
            launcher.failure = error
            return 0

    return CFUNCTYPE(c_int if name == "tir_read_fault" else None, *parameters)(hook)


_NUMBERS = POINTER(c_int64)
_HOOKS = {
    name: _hook(name, *parameters)
    for name, parameters in {
        "tir_launch": (c_int, _NUMBERS, _NUMBERS, c_int64, c_void_p),
        "tir_tensor_map": (c_void_p, c_void_p, c_int, c_int, _NUMBERS, _NUMBERS, _NUMBERS, c_int),
        "tir_upload": (c_void_p, c_void_p, c_int64),
        "tir_clear_fault": (c_void_p,),
        "tir_read_fault": (c_void_p,),
    }.items()
}


def connect(library: ctypes.CDLL) -> None:
    """Points the hooks in a module's host code at the launcher that runs it."""
    for name, hook in _HOOKS.items():
        c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value
