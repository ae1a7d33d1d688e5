"""Runs a program in the emulator with its counters on."""

import ctypes
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tir.analysis.limits import program_budget
from tir.codegen.build import require_program
from tir.codegen.c.toolchain import cxx_compiler
from tir.codegen.cuda.emit import emit
from tir.codegen.cuda.emulator.runner import EmulatedRunner
from tir.codegen.cuda.lower import lower
from tir.codegen.cuda.nvrtc import compile_cubin
from tir.codegen.profiler.counts import Statement, total
from tir.codegen.profiler.records import Launch, Profile
from tir.codegen.runner import words
from tir.codegen.targets import as_target
from tir.errors import BuildError
from tir.ir.program import Program
from tir.ir.traversal import size_names
from tir.running.arrays import Array
from tir.targets.target import Target

# Unoptimized, so that the accesses are those of the source, whichever compiler builds it.
REPORTING = ("-DTIR_PROFILED", "-O0")
# Clang leaves out a load if a store to the same address follows.
CLANG_REPORTING = ("-mllvm", "-tsan-instrument-read-before-write")
KERNEL_HEAD = 'extern "C" __global__'
CONTINUATION = re.compile(r"else\b|while\b.*;$|[#}]")


def profile(program: Program, target: str | Target, /, *args: Any, **sizes: int) -> Profile:
    """Runs a program's CUDA in the emulator, and counts what a card would do in each launch.

    It takes the arguments of a call, and fills the outputs among them.
    """
    require_program(program)
    machine = as_target(target, program)
    if not machine.is_gpu:
        raise BuildError(f'only CUDA can be profiled, not "{machine}"; try "cuda:sm_90a"')
    architecture = machine.architecture
    with program_budget(BuildError, program.body):
        module = emit(lower(program, architecture), size_names(program.params), architecture)
    cubin = compile_cubin(module.device, architecture)
    runner = _CountingRunner(program, replace(module, device=_marked(module.device)), machine)
    runner.call(args, sizes, key=None)

    lines, launches = ["", *module.device.split("\n")], []
    for record in map(json.loads, runner.report.splitlines()):
        kernel = module.kernels[record["kernel"]]
        statements = [
            Statement(text=lines[counts["line"]].strip(), **counts)
            for counts in record["statements"]
        ]
        launch = Launch(
            kernel=kernel,
            target=machine,
            blocks=record["blocks"],
            threads=record["threads"],
            shared_bytes=record["shared_bytes"],
            registers=cubin.registers[kernel],
            spill_bytes=cubin.spill_bytes[kernel],
            statements=tuple(statements),
            **total(statements),
        )
        launches.append(launch)
    return Profile(launches)


class _CountingRunner(EmulatedRunner):
    report = ""  # of the last call, as counters.h writes it

    def sanitized(self, *flags: str) -> Path:
        is_clang = cxx_compiler().defines("__clang__")
        return self.reporting(*REPORTING, *(CLANG_REPORTING if is_clang else ()))

    def emulate(self, arrays: Sequence[Array], sizes: Sequence[int], scratch: Array) -> int:
        buffers = [*arrays, *self.constants, scratch]
        spans = [number for buffer in buffers for number in (buffer.ctypes.data, buffer.nbytes)]
        self.library.tir_start_counting(words(spans), len(buffers))
        try:
            return super().emulate(arrays, sizes, scratch)
        finally:
            self.library.tir_stop_counting.restype = ctypes.c_char_p
            self.report = self.library.tir_stop_counting().decode()


def _marked(source: str) -> str:
    """The source, with kernels that tell the counters which line and iteration they are at.

    An intrinsic's code may spread a statement over several lines. That counts as the line before.
    """
    lines = source.split("\n")
    is_in_kernel = is_between_statements = False
    for at, line in enumerate(lines):
        code = line.partition("//")[0].strip()
        if is_in_kernel and is_between_statements and _is_whole(code):
            if code.startswith("for (") and code.endswith("{"):
                lines[at] = line.replace("for (", f"TIR_FOR({at + 1})(", 1)
            elif not lines[at - 1].lstrip().startswith("#pragma"):
                lines[at] = f"tir_at_line({at + 1}); {line}"
        is_in_kernel = line.startswith(KERNEL_HEAD) or (is_in_kernel and line != "}")
        if code and not code.startswith("#pragma"):
            is_between_statements = code.endswith((";", "{", "}"))
    return "\n".join(lines)


def _is_whole(code: str) -> bool:
    """Whether a line is a statement, or the head of one with a body."""
    closed = code.removesuffix("{")
    is_balanced = all(closed.count(left) == closed.count(right) for left, right in ("()", "{}"))
    return code.endswith((";", "{")) and is_balanced and not CONTINUATION.match(code)
