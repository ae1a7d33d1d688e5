"""A module on one card: its kernels and constants there, and the Python side of card.h."""

import contextlib
import ctypes
import weakref
from collections.abc import Sequence

from tir.codegen.cuda import driver
from tir.codegen.cuda.arrays import ALIGNMENT, LEGACY_STREAM
from tir.codegen.cuda.module import Module
from tir.codegen.runner import words
from tir.errors import CallError

DRIVER_FAILED = -4  # a status, as in card.h
DRIVER_FUNCTIONS = (
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuLaunchKernel",
    "cuTensorMapEncodeTiled",
    "cuMemsetD8Async",
    "cuMemcpyDtoHAsync",
    "cuStreamSynchronize",
)


class _Failure(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_char_p),
        ("error", ctypes.c_int64),
        ("kernel", ctypes.c_int64),
        ("grid", ctypes.c_int64 * 3),
        ("block", ctypes.c_int64 * 3),
        ("shared_bytes", ctypes.c_int64),
    )


class Loaded:
    """`host` is the module's host code. The constants stay on the card while this lives."""

    def __init__(
        self,
        module: Module,
        cubin: bytes,
        host: ctypes.CDLL,
        constants: Sequence[bytes],
        device: int,
    ) -> None:
        self._names, self._host, self.device = module.kernels, host, device
        host.tir_failure.restype = ctypes.POINTER(_Failure)
        self._allocations: list[int] = []
        weakref.finalize(self, _free, device, self._allocations).atexit = False
        with driver.on_device(device):
            kernels = driver.functions(device, cubin, module.kernels)
            self._constants = [self._uploaded(constant) for constant in constants]
            zeros = self._uploaded(bytes(ALIGNMENT)) if "tir_tensor_map" in module.host else 0
        fields = [*map(driver.address_of, DRIVER_FUNCTIONS), driver.context(device), zeros]
        fields += kernels.values()
        self._card = (ctypes.c_uint64 * len(fields))(*map(int, fields))

    def run(self, stream: int, addresses: Sequence[int], sizes: Sequence[int], scratch: int) -> int:
        """Runs the host code on parameters at these addresses, and returns its status."""
        card, count = ctypes.addressof(self._card), len(addresses) + len(self._constants)
        request = [card, stream, scratch, count, *addresses, *self._constants, *sizes]
        status: int = self._host.tir_run(words(request))
        if status == DRIVER_FAILED:
            raise self._failure()
        return status

    def _uploaded(self, data: bytes) -> int:
        """It waits for the copy, as any stream may be the first to read it."""
        if not data:
            return 0
        address = int(driver.call("cuMemAlloc", len(data)))
        self._allocations.append(address)
        driver.call("cuMemcpyHtoDAsync", address, data, len(data), LEGACY_STREAM)
        driver.call("cuStreamSynchronize", LEGACY_STREAM)
        return address

    def _failure(self) -> CallError:
        failure = self._host.tir_failure().contents
        function = failure.function.decode()
        message = f"{function} failed with {driver.api().CUresult(failure.error).name}"
        if function != "cuLaunchKernel":
            return CallError(message)
        return CallError(
            f"kernel {self._names[failure.kernel]}, with {failure.grid[:]} blocks of"
            f" {failure.block[:]} threads and {failure.shared_bytes} bytes of shared memory:"
            f" {message}"
        )


def _free(device: int, addresses: list[int]) -> None:
    if not addresses:
        return
    # A context that has failed refuses every call, and has lost its memory anyway.
    with contextlib.suppress(CallError), driver.on_device(device):
        driver.call("cuCtxSynchronize")  # a kernel may still be reading them
        for address in addresses:
            driver.call("cuMemFree", address)
