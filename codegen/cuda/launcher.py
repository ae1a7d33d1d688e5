"""One call's work on a stream, around its kernels: memory, copies and the time that they take."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from tir.codegen.cuda import driver
from tir.errors import CallError
from tir.running.arrays import Array


class Launcher:
    """Memory from `allocate` is freed on leaving the `with`, in the stream's order."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.allocations: list[int] = []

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

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the card takes over what `work` adds to the stream, by its own clock."""
        with contextlib.ExitStack() as events:

            def new_event() -> object:
                event = driver.call("cuEventCreate", 0)
                events.callback(driver.call, "cuEventDestroy", event)
                return event

            start, end = new_event(), new_event()
            driver.call("cuEventRecord", start, self.stream)
            work()
            driver.call("cuEventRecord", end, self.stream)
            driver.call("cuEventSynchronize", end)
            return float(driver.call("cuEventElapsedTime", start, end)) / 1000
