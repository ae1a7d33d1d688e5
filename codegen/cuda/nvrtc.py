"""Compiles CUDA C++ for a card with NVRTC, which needs neither a card nor the toolkit."""

import importlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tir.codegen.cache import cached
from tir.errors import BuildError

HERE = Path(__file__).parent
INSTALL = (
    "Install the extra [cuda] (in a clone: pip install '.[cuda]'),"
    " or run on the CPU with `emulate=True`."
)
# Diagnostic 177 says that a name is never used.
OPTIONS = (
    "--std=c++17",
    "--device-int128",
    "--fmad=false",
    "--ptxas-options=-v",
    "--diag-suppress=177",
)
# What ptxas says of each kernel.
REPORT = re.compile(
    r"Function properties for (\w+)\n"
    r".*?(\d+) bytes spill stores, (\d+) bytes spill loads\n"
    r".*?Used (\d+) registers"
)


@dataclass(frozen=True)
class Cubin:
    data: bytes = field(repr=False)
    log: str = field(repr=False)  # ptxas warns here when it serializes wgmma or ignores setmaxnreg
    registers: dict[str, int]  # of one thread, by kernel
    spill_bytes: dict[str, int]  # stored and loaded, by kernel


def compile_cubin(source: str, architecture: str) -> Cubin:
    try:
        nvrtc: Any = importlib.import_module("cuda.bindings.nvrtc")
        version = tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise BuildError(f"CUDA needs NVRTC, which cannot be loaded ({cause}). {INSTALL}") from None
    options = [f"--gpu-architecture={architecture}", *OPTIONS]
    if version >= (12, 9):  # a hit in NVRTC's own cache would skip ptxas, and its report
        options.append("--no-cache")

    def make(made: Path) -> None:
        log, cubin = _compile(nvrtc, source, [*options, f"--include-path={HERE}"])
        made.write_bytes(log + b"\0" + cubin)

    log_bytes, _, data = cached((source, options, version), make).read_bytes().partition(b"\0")
    log = log_bytes.decode(errors="replace")
    registers, spill_bytes = {}, {}
    for kernel, stored, loaded, count in REPORT.findall(log):
        registers[kernel], spill_bytes[kernel] = int(count), int(stored) + int(loaded)
    return Cubin(data, log, registers, spill_bytes)


def _compile(nvrtc: Any, source: str, options: list[str]) -> tuple[bytes, bytes]:
    """The log and the cubin."""

    def call(name: str, *args: Any) -> Any:
        status, *values = getattr(nvrtc, name)(*args)
        if status:
            raise BuildError(f"{name} failed with {status.name}")
        return values[0] if values else None

    def read(what: str) -> bytes:
        memory = bytearray(call(f"nvrtcGet{what}Size", program))
        call(f"nvrtcGet{what}", program, memory)
        return bytes(memory)

    program = call("nvrtcCreateProgram", source.encode(), b"device.cu", 0, [], [])
    try:
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = read("ProgramLog").replace(b"\0", b"")
        if status:
            complaint = log.decode(errors="replace")[:4000]
            raise BuildError(f"NVRTC failed with {status.name} ({options[0]}):\n{complaint}")
        return log, read("CUBIN")
    finally:
        call("nvrtcDestroyProgram", program)
