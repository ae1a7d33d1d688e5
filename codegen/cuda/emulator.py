"""Runs a CUDA module on the CPU. emulator.h stands in for CUDA, and emulator_core.h for the
card.
"""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np

from tir.codegen.c.kernel import Kernel
from tir.codegen.c.toolchain import compile_cxx
from tir.codegen.cuda.arrays import ALIGNMENT
from tir.codegen.cuda.module import Module
from tir.errors import CallError
from tir.ir.program import Program
from tir.running.arguments import Array

FAILED = -3  # as in emulator_core.h
SHARED_KIB = {
    "sm_80": 163,
    "sm_87": 163,
    "sm_90a": 227,
    "sm_100": 227,
    "sm_103": 227,
}  # for one block; the others have 99
# Signed overflow stays undefined, as it is on the card. Shared memory is reused at different types.
FLAGS = (
    f"-I{Path(__file__).parent}",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-strict-aliasing",
)


class EmulatedKernel(Kernel):
    """Threads and blocks run in an order that $TIR_EMULATOR_SEED chooses.

    What the card would refuse is a CallError.
    """

    def __init__(self, program: Program, module: Module) -> None:
        self.module = module
        super().__init__(program)
        self._library.tir_last_failure.restype = ctypes.c_char_p
        self._library.tir_keep_failures()

    def _compiled(self) -> tuple[str, Path]:
        return self.module.device, self._sanitized()

    def _sanitized(self, *flags: str) -> Path:
        core = compile_cxx('#include "emulator_core.h"\n', *FLAGS, *flags, "-O3", "-c")
        return compile_cxx(
            _library(self.module, len(self.program.params)),
            *FLAGS,
            *flags,
            "-O1",
            "-shared",
            str(core),
        )

    def __call__(self, /, *args: Any, **sizes: int) -> Any:
        arrays, solved = self._signature.bind(args, sizes)
        self._signature.tell_autograd(args)
        aligned = [_aligned(array) for array in arrays]
        self._checked_call(aligned, solved, None)
        for param, array, copy in zip(self.program.params, arrays, aligned, strict=True):
            if param.name in self._signature.written and copy is not array:
                array[...] = copy
        return self._signature.results(args, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return EmulatedKernel, (self.program, self.module)

    def _failure(self, status: int) -> CallError:
        return (
            CallError(self._library.tir_last_failure().decode())
            if status == FAILED
            else super()._failure(status)
        )


def _aligned(array: Array) -> Array:
    if array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % ALIGNMENT == 0:
        return array
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(
        array.shape, array.dtype.newbyteorder("="), memory.data, -memory.ctypes.data % ALIGNMENT
    )
    copy[...] = array
    return copy


def _library(module: Module, argument_count: int) -> str:
    """The module's own `tir_entry` is renamed, and runs inside the emulator's."""
    bounds = {
        name: most
        for most, name in re.findall(r"__launch_bounds__\((\d+)[\d, ]*\)\s*(\w+)", module.device)
    }
    table = "".join(
        f'{{"{name}", tir_run<{name}>, {bounds.get(name, 1024)}}}, ' for name in module.kernels
    )
    shared_bytes = 1024 * SHARED_KIB.get(module.architecture, 99)
    lines = [
        '#include "emulator.h"',
        '#line 1 "device.cu"',
        module.device,
        "#define tir_entry tir_host_entry",
        '#line 1 "host.c"',
        module.host,
        "#undef tir_entry",
        f"static const tir_Kernel tir_kernels[] = {{{table}{{}}}};",
        "TIR_EXPORT int tir_entry(void* const* arguments, const i64* sizes, char* scratch) {",
        (
            f"  tir_Module module = {{tir_host_entry, {argument_count}, tir_kernels,"
            f' "{module.architecture}", {shared_bytes}}};'
        ),
        "  return tir_emulate(module, arguments, sizes, scratch);",
        "}",
    ]
    return "\n".join(lines) + "\n"
