"""Brings a call's arguments to the card in the form that kernels assume, and the results back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tir.codegen.cuda.arrays import ALIGNMENT, NO_WAIT, DeviceArray, Jax, exported, library_of
from tir.codegen.cuda.launcher import Launcher
from tir.errors import CallError
from tir.running.arrays import Array


class Transfers:
    """`like` is the first argument on the card, if there is one.

    Its library gives the stream and the new arrays.
    """

    def __init__(self, launcher: Launcher, like: Any) -> None:
        self.launcher, self.like, self.library = launcher, like, library_of(like)
        self.must_wait = not self.library.has_streams
        self.held: list[object] = []
        self.returns: list[Callable[[], None]] = []

    def view(self, name: str, arg: Any) -> DeviceArray:
        is_in_order = library_of(arg) is self.library and self.library.has_streams
        self.must_wait |= not is_in_order
        view = exported(name, arg, NO_WAIT if is_in_order else self.launcher.stream)
        self.held.append(view)
        return view

    def new(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray | None:
        try:
            array = self.library.empty(shape, dtype, self.like)
        except (RuntimeError, MemoryError, TypeError, ValueError) as error:
            raise CallError(
                f"there is no room on the card for {name}, of shape {shape}: {error}"
            ) from None
        return None if array is None else self.view(name, array)

    def scratch(self, size: int) -> int:
        """A library's allocator is faster than the driver's, and may hold all the free memory."""
        view = None
        if size and self.library.has_streams:
            view = self.new("the temporaries", (size,), np.dtype(np.uint8))
        return view.address if view else self.launcher.allocate(size)

    def from_card(self, name: str, view: DeviceArray, is_written: bool) -> int:
        if view.fits_kernels():
            return view.address
        library = library_of(view.array)
        if isinstance(library, Jax):
            return self.from_host(np.asarray(view.array), is_needed=True, is_written=False)
        if (copy := library.empty(view.shape, view.dtype, view.array)) is None:
            raise CallError(
                f"argument {name} must be contiguous and start at a multiple of {ALIGNMENT} bytes;"
                " pass a copy"
            )
        copy[...] = view.array
        if is_written:
            self.returns.append(lambda: view.array.__setitem__(..., copy))
        return self.view(name, copy).address

    def from_host(self, array: Array, is_needed: bool, is_written: bool) -> int:
        dense = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
        address, self.must_wait = self.launcher.allocate(dense.nbytes), True
        self.held.append(dense)
        if is_needed:
            self.launcher.upload(address, dense)

        def bring_back() -> None:
            self.launcher.download(dense, address)
            if dense is not array:
                self.launcher.wait()
                array[...] = dense

        if is_written:
            self.returns.append(bring_back)
        return address

    def output(self, name: str, on_host: Array, is_all_written: bool) -> tuple[int, Any]:
        """The address of an output that was left out, and its array on the card.

        The array is None if the result comes back to `on_host` instead.
        """
        if (view := self.new(name, on_host.shape, on_host.dtype)) is None:
            return self.from_host(on_host, is_needed=not is_all_written, is_written=True), None
        if not is_all_written:
            self.launcher.zero(view.address, on_host.nbytes)
        return view.address, view.array

    def finish(self) -> None:
        if self.must_wait:
            self.launcher.wait()  # another library copies back on a stream of its own
        for bring_back in self.returns:
            bring_back()
        if self.must_wait and self.returns:
            self.launcher.wait()
