"""Compiles a CUDA module as C++, with the emulator, and calls it."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tir.codegen.c.toolchain import compile_cxx
from tir.codegen.cuda.arrays import ALIGNMENT
from tir.codegen.cuda.module import Module
from tir.codegen.runner import NO_MEMORY, Runner, aligned_empty
from tir.errors import CallError
from tir.ir.program import Program
from tir.running.arguments import Signature
from tir.running.arrays import Array
from tir.targets.machines import gpu
from tir.targets.target import Target

FAILED = -3  # as in core.h
ATOMIC_BYTES = 4  # the least that tir.cuh swaps
SCRATCH_ALIGNMENT = 256  # as the driver allocates
# Signed overflow stays undefined, as it is on the card. Shared memory is reused at different types.
FLAGS = (
    f"-I{Path(__file__).parents[1]}",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-strict-aliasing",
)
LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\((\d+)[\d, ]*\)\s*(\w+)")
CLUSTER = re.compile(r"__cluster_dims__\((\d+), 1, 1\) __launch_bounds__\(.*?\)\s*(\w+)")


class EmulatedRunner(Runner):
    """Threads and blocks run in an order that $TIR_EMULATOR_SEED chooses.

    What the card would refuse is a CallError.
    """

    def __init__(self, program: Program, module: Module, target: Target | None = None) -> None:
        target = target or gpu(module.architecture)
        self.module = module
        self.library_source = _library_source(
            module, target, len(program.params) + len(program.constants)
        )
        super().__init__(Signature(program), target, module.device, self.sanitized())
        if "tir_atomic(" in module.device:
            self.word_bytes = ATOMIC_BYTES
        self.library.tir_last_failure.restype = ctypes.c_char_p
        self.library.tir_keep_failures()

    def __reduce__(self) -> tuple[Any, ...]:
        return EmulatedRunner, (self.program, self.module, self.target)

    def sanitized(self, *flags: str) -> Path:
        if "tir_tensor_map(" in self.module.host and not flags:
            return self.reporting("-O1")  # a plain load needs a fence before TMA overwrites it
        return compile_cxx(self.library_source, *FLAGS, *flags, "-O1", "-shared", core(*flags))

    def reporting(self, *flags: str) -> Path:
        """A library whose kernels tell the emulator of each plain load and store."""
        module = compile_cxx(self.library_source, *FLAGS, *flags, "-fsanitize=thread", "-c")
        receivers = '#include "emulator/plain_accesses.h"\n'
        return compile_cxx(receivers, *FLAGS, "-O2", "-shared", str(module), core())

    def call(self, args: Sequence[Any], given: Mapping[str, int], key: bytes | None) -> Any:
        arrays, solved = self.signature.bind(args, given)
        self.signature.tell_autograd(args)
        sizes = self.size_list(solved)
        aligned, scratch = [_aligned(array) for array in arrays], self._scratch(sizes)
        if status := self.emulate(aligned, sizes, scratch):
            raise self.failure(status)
        self.copy_back(arrays, aligned)
        return self.signature.results(args, arrays)

    def emulate(self, arrays: Sequence[Array], sizes: Sequence[int], scratch: Array) -> int:
        """Runs the program, and returns its status."""
        return self.enter([array.ctypes.data for array in arrays], sizes, scratch.ctypes.data)

    def repeatable(self, args: Sequence[Any], given: Mapping[str, int]) -> NoReturn:
        raise CallError(
            "an emulated kernel cannot be benchmarked:"
            " its time on the CPU says nothing of its time on a card"
        )

    def failure(self, status: int) -> CallError:
        if status == FAILED:
            return CallError(self.library.tir_last_failure().decode())
        return super().failure(status)

    def _scratch(self, sizes: Sequence[int]) -> Array:
        size = self.scratch_to_allocate(sizes)
        try:
            return aligned_empty((size,), np.dtype(np.uint8), SCRATCH_ALIGNMENT)
        except MemoryError:
            raise self.failure(NO_MEMORY) from None


def core(*flags: str) -> str:
    """The path of the object file that each module is linked with."""
    level = "-O0" if flags else "-O3"  # with sanitizers, optimizing it takes longer than it saves
    return str(compile_cxx('#include "emulator/core.h"\n', *FLAGS, *flags, level, "-c"))


def _aligned(array: Array) -> Array:
    """The array, or a copy of it, in the form that kernels assume."""
    if array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype.newbyteorder("="), ALIGNMENT)
    copy[...] = array
    return copy


def _library_source(module: Module, target: Target, argument_count: int) -> str:
    """The module's own `tir_entry` is renamed, and runs inside the emulator's."""
    most_threads = {name: most for most, name in LAUNCH_BOUNDS.findall(module.device)}
    cluster_blocks = {name: count for count, name in CLUSTER.findall(module.device)}
    table = "".join(
        f'{{"{name}", tir_run<{name}>, {most_threads.get(name, target.threads)},'
        f" {cluster_blocks.get(name, 1)}}}, "
        for name in module.kernels
    )
    limits = f'"{module.architecture}", {target.shared_bytes}'
    lines = [
        '#include "emulator/device.h"',
        '#line 1 "device.cu"',
        module.device,
        "#define tir_entry tir_host_entry",
        '#line 1 "host.c"',
        module.host,
        "#undef tir_entry",
        f"static const tir_Kernel tir_kernels[] = {{{table}{{}}}};",
        "TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {",
        f"  tir_Module module = {{tir_host_entry, {argument_count}, tir_kernels, {limits}}};",
        "  return tir_emulate(module, arguments, sizes, scratch);",
        "}",
    ]
    return "\n".join(lines) + "\n"
