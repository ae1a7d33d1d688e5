"""What every back end shares in calling a compiled program.

Each back end compiles a program into a library with the same two functions:

    int tir_entry(void* const* arguments, const i64* sizes, char* scratch);
    f64 tir_scratch_bytes(const i64* sizes);

`arguments` points at the program's parameters, and then at all its constants.
`tir_entry` returns a status: 0, or the code of a check that failed.
"""

import ctypes
import math
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tir.codegen.nodes import BAD_SIZES, TOO_LARGE
from tir.errors import BuildError, CallError, OutOfBounds
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature, evaluate
from tir.running.arrays import Array
from tir.targets.target import Target

UNUSUAL, NO_MEMORY = -1, -2  # statuses, as in c/call.c
MOST_SCRATCH_BYTES = 2**47  # no address space holds more
MOST_SHAPES_KEPT = 1024  # a kernel remembers what it worked out for so many shapes of arguments
CONSTANT_ALIGNMENT = 64  # a cache line


def wall_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Repeatable(NamedTuple):
    """One call, ready to be repeated on copies of the arguments that it writes."""

    sizes: Mapping[str, int]
    run: Callable[[], None]
    wait: Callable[[], None]  # returns when the runs so far are done
    restore: Callable[[], None]  # gives the arguments that a run updates their first values
    may_batch: bool  # whether runs may follow each other without a `restore`
    seconds: Callable[[Callable[[], object]], float] = wall_seconds  # that some runs take


class Runner(ABC):
    """A compiled program, loaded. A subclass brings a call's arguments to where it runs."""

    def __init__(self, signature: Signature, target: Target, source: str, path: Path) -> None:
        self.signature, self.program = signature, signature.program
        self.target, self.source, self.path = target, source, path
        self.library = load(path)
        self.library.tir_scratch_bytes.restype = ctypes.c_double
        # The library holds no constants, so programs that differ only in theirs share it.
        self.constants = constant_arrays(self.program)
        self.constant_addresses = [array.ctypes.data for array in self.constants]
        # The kernel may update an element through the aligned word of this size that holds it.
        self.word_bytes = 1
        # Takes a call's arguments. It returns 0 if it ran the call, which it may do unchecked
        # only if `call` has accepted such arguments before. c/call.c lists its other answers.
        self.shortcut: Callable[..., Any] = lambda *args: UNUSUAL

    @abstractmethod
    def call(self, args: Sequence[Any], given: Mapping[str, int], key: bytes | None) -> Any:
        """Checks the arguments, runs the program, and returns the outputs that were left out.

        `given` holds the sizes passed by name. `key` is what `shortcut` knows the arguments by.
        """

    @abstractmethod
    def repeatable(
        self, args: Sequence[Any], given: Mapping[str, int]
    ) -> AbstractContextManager[Repeatable]:
        """Prepares a call for timing."""

    def sanitized(self, *flags: str) -> Path:
        """The library built with these flags too. Only a process built with them can load it."""
        raise BuildError("a kernel for a card cannot run under the CPU's sanitizers")

    def size_list(self, sizes: Mapping[str, int]) -> list[int]:
        """The sizes in the order that the library takes them."""
        for buffer in self.program.temporaries:
            if any(evaluate(extent, sizes) >= 2**62 for extent in buffer.shape):
                raise CallError(f"temporary {buffer.name} is too large at these sizes")
        return [sizes[name] for name in self.signature.sizes]

    def scratch_bytes(self, sizes: Sequence[int]) -> int:
        return int(self.library.tir_scratch_bytes(words(sizes)))

    def scratch_to_allocate(self, sizes: Sequence[int]) -> int:
        needed = self.library.tir_scratch_bytes(words(sizes))
        if not needed < MOST_SCRATCH_BYTES:
            raise self.failure(NO_MEMORY)
        return int(needed)

    def enter(self, addresses: Sequence[int], sizes: Sequence[int], scratch: int) -> int:
        """Calls `tir_entry` with the parameters at these addresses, and returns its status."""
        arguments = words([*addresses, *self.constant_addresses])
        return int(self.library.tir_entry(arguments, words(sizes), ctypes.c_void_p(scratch)))

    def copy_back(self, arrays: Sequence[Array], copies: Sequence[Array]) -> None:
        """Gives the caller's arrays what the program wrote to the copies that stood in for them."""
        for param, array, copy in zip(self.program.params, arrays, copies, strict=True):
            if param.name in self.signature.written and copy is not array:
                array[...] = copy

    def failure(self, status: int) -> CallError:
        """What a status other than 0 means."""
        if status == NO_MEMORY:
            return CallError(
                "there is not enough memory for the kernel's temporaries at these sizes"
            )
        if status == BAD_SIZES:
            return CallError(
                "at these sizes, an integer that the program computes is too large;"
                " nothing has been written"
            )
        if status == TOO_LARGE:
            cause = "an integer needs more than 128 bits, or a loop's variable more than 64"
            return CallError(f"{cause}; the outputs hold nothing meaningful")
        return OutOfBounds(list(self.program.buffers)[status - 1])


def load(path: Path, loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    try:
        return loader(str(path))
    except OSError as error:
        raise BuildError(f"a compiled library cannot be loaded: {error}") from None


def words(numbers: Sequence[int]) -> bytes:
    """An array of 64-bit integers, for C."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int) -> Array:
    """An array, not yet filled, whose address is a multiple of `alignment`."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, dtype, memory.data, offset=-memory.ctypes.data % alignment)


def constant_arrays(program: Program) -> list[Array]:
    return [_elements(constant) for constant in program.constants]


def _elements(constant: Buffer) -> Array:
    unaligned = np.frombuffer(constant.data, constant.dtype.dtype)
    elements = aligned_empty(unaligned.shape, unaligned.dtype, CONSTANT_ALIGNMENT)
    elements[...] = unaligned
    return elements
