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
    "Install the extra [cuda] (in a clone: pip install '.[cuda]'), or run on the CPU with"
    " `emulate=True`."
)
# Diagnostic 177 says that a name is never used.
OPTIONS = (
    "--std=c++17",
    "--device-int128",
    "--fmad=false",
    "--ptxas-options=-v",
    "--diag-suppress=177",
)
REPORT = re.compile(
    r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads\n.*?Used"
    r" (\d+) registers"
)


@dataclass(frozen=True)
class Cubin:
    data: bytes = field(repr=False)
    log: str = field(repr=False)  # ptxas warns here when it serializes wgmma or ignores setmaxnreg
    registers: dict[str, int]  # a thread, by kernel
    spill_bytes: dict[str, int]  # stored and loaded, by kernel


def compile_cubin(source: str, architecture: str) -> Cubin:
    try:
        nvrtc: Any = importlib.import_module("cuda.bindings.nvrtc")
        version = tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        raise BuildError(
            f"CUDA needs NVRTC, which cannot be loaded ({str(error).splitlines()[0]}). {INSTALL}"
        ) from None
    # A hit in NVRTC's own cache would skip ptxas, and its report.
    options = (
        f"--gpu-architecture={architecture}",
        *OPTIONS,
        *["--no-cache"] * (version >= (12, 9)),
    )

    def make(made: Path) -> None:
        made.write_bytes(b"\0".join(_compile(nvrtc, source, [*options, f"--include-path={HERE}"])))

    text, _, data = cached((source, options, version), make).read_bytes().partition(b"\0")
    reports = REPORT.findall(log := text.decode(errors="replace"))
    registers = {name: int(count) for name, _, _, count in reports}
    return Cubin(
        data,
        log,
        registers,
        {name: int(stored) + int(loaded) for name, stored, loaded, _ in reports},
    )


def _compile(nvrtc: Any, source: str, options: list[str]) -> tuple[bytes, bytes]:
    """The log and the cubin."""

    def call(name: str, *args: Any) -> Any:
        status, *values = getattr(nvrtc, name)(*args)
        if status:
            raise BuildError(f"{name} failed with {status.name}")
        return values[0] if values else None

    def read(what: str) -> bytes:
        call(f"nvrtcGet{what}", program, memory := bytearray(call(f"nvrtcGet{what}Size", program)))
        return bytes(memory)

    program = call("nvrtcCreateProgram", source.encode(), b"device.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        log = read("ProgramLog").replace(b"\0", b"")
        if status:
            raise BuildError(
                f"NVRTC failed with {status.name}"
                f" ({options[0]}):\n{log.decode(errors='replace')[:4000]}"
            )
        return log, read("CUBIN")
    finally:
        call("nvrtcDestroyProgram", program)
