"""Finds the C and C++ compilers, and runs them. What they build is cached."""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tir.codegen.cache import cached
from tir.errors import BuildError, warn

HERE = Path(__file__).parent
# Integers wrap. Floats follow IEEE arithmetic, and only the multiply-adds that the source spells
# out are fused.
FLAGS = (
    "-std=gnu11",
    "-pipe",
    "-O2",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-Wno-psabi",
)
CXX_FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
INSTALL = {
    "C": (
        "Install one (apt install gcc, dnf install gcc or brew install gcc), or set $CC to GCC or"
        " Clang."
    ),
    "C++": (
        "Install one (apt install g++, dnf install gcc-c++ or brew install gcc), or set $CXX to GCC"
        " or Clang."
    ),
}
INSTALL_OPENMP = (
    "For Clang, install libomp (apt install libomp-dev, or dnf install libomp-devel). "
    "On macOS, brew install gcc and set $CC to it, as in CC=gcc-15."
)
# It makes the compiler link its OpenMP runtime. `threads` counts those of a parallel region.
OPENMP_PROBE = """int threads(void) {
  int count = 0;
#pragma omp parallel reduction(+ : count)
  count += 1;
  return count;
}
"""
# A source with this line can be compiled in pieces. For any j from 1 to n, compiling it with
# -DTIR_JOBS=j and each -DTIR_PART from 0 to j - 1 gives objects that link into the same library.
PARTS = re.compile(r"(?m)^#define TIR_PARTS (\d+)$")


class CompilerError(BuildError):
    """The compiler ran, and refused its input or its flags."""


@dataclass(frozen=True)
class Compiler:
    language: str  # "C" or "C++"
    command: tuple[str, ...]  # with the flags that select the CPU
    macros: str  # what it predefines for that CPU, its own version included

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros


def compiler(cpu_flags: tuple[str, ...] = ()) -> Compiler:
    """`$CC`, else `cc`, for the CPU that the flags select.

    With no flags it builds for this machine's CPU, unless `$CC` names another with -march or -mcpu.
    """
    return _probe(os.environ.get("CC", "").strip() or "cc", cpu_flags)


def cxx_compiler() -> Compiler:
    """`$CXX`, else `c++`."""
    return _probe_cxx(os.environ.get("CXX", "").strip() or "c++")


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _split(variable: str, setting: str) -> list[str]:
    try:
        return shlex.split(setting)
    except ValueError as error:
        raise BuildError(f"${variable} is not a command ({error}): {setting}") from None


def _predefined_macros(command: Sequence[str], language: str) -> str:
    listing = _run([*command, "-dM", "-E", "-x", language.lower(), os.devnull], language)
    return "\n".join(sorted(listing.splitlines()))


@functools.cache
def _probe_cxx(setting: str) -> Compiler:
    command = _split("CXX", setting)
    return Compiler("C++", tuple(command), _predefined_macros(command, "C++"))


@functools.cache
def _probe(setting: str, cpu_flags: tuple[str, ...]) -> Compiler:
    command = _split("CC", setting)
    own_choice = [word for word in command if word.startswith(("-march=", "-mcpu="))]
    if cpu_flags:
        command = [word for word in command if word not in own_choice] + list(cpu_flags)
    elif not own_choice:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        command.append("-march=native" if is_x86 else "-mcpu=native")
    found = Compiler("C", tuple(command), _predefined_macros(command, "C"))
    if not found.defines("__GNUC__"):
        raise BuildError(
            f"`{setting}` is not GCC or Clang, whose vector extensions the kernels use."
            f" {INSTALL['C']}"
        )
    if found.defines("__AVX512F__") and not cpu_flags:
        return Compiler("C", (*command, "-mprefer-vector-width=512"), found.macros)
    return found


def _run(command: Sequence[str], language: str) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            check=False,
        )
    except OSError as error:
        raise BuildError(
            f"there is no {language} compiler: `{command[0]}` cannot be run ({error.strerror})."
            f" {INSTALL[language]}"
        ) from None
    if done.returncode:
        raise CompilerError(
            f"the {language} compiler failed: {shlex.join(command)}\n{done.stderr[-4000:]}"
        )
    return done.stdout


def _compile(found: Compiler, source: str, flags: Sequence[str], libraries: Sequence[str]) -> Path:
    is_c = found.language == "C"
    command = (*found.command, *(FLAGS if is_c else CXX_FLAGS))

    def make(made: Path) -> None:
        text = made.with_name("kernel.c" if is_c else "kernel.cpp")
        text.write_text(source, encoding="utf-8")
        compiling = [*command, f"-I{HERE}", *flags]
        parts = PARTS.search(source)
        jobs = min(int(parts[1]), usable_cores()) if parts and is_c else 1
        inputs = _compile_parts(compiling, text, jobs) if jobs > 1 else [str(text)]
        _run([*compiling, *inputs, "-o", str(made), *libraries], found.language)

    program = os.path.realpath(shutil.which(command[0]) or command[0])  # `cc` may be `gcc`
    return cached((source, program, command[1:], (*flags,), (*libraries,), found.macros), make)


def _compile_parts(command: Sequence[str], text: Path, jobs: int) -> list[str]:
    """Compiles the parts of a C source at the same time, and returns the objects' paths."""

    def compile_part(part: int) -> str:
        made = str(text.with_name(f"part{part}.o"))
        selection = f"-DTIR_JOBS={jobs}", f"-DTIR_PART={part}"
        _run([*command, *selection, "-c", str(text), "-o", made], "C")
        return made

    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(compile_part, range(jobs)))


def compile_executable(source: str, *flags: str) -> Path:
    """The program that the C compiler makes of a source. The flags may name libraries."""
    return _compile(compiler(), source, (), flags)


def compile_cxx(source: str, *flags: str) -> Path:
    """The file that the C++ compiler makes of a source. The flags may name objects to link."""
    found = cxx_compiler()
    if found.defines("__clang__"):
        # These two checks need Clang's runtime for C++, and the sandbox is a C program.
        flags += ("-fno-sanitize=function,vptr",)
    return _compile(found, source, (), flags)


def compile_library(source: str, *flags: str, using: Compiler | None = None) -> Path:
    """The shared library that the C compiler makes of a source, by default for this machine."""
    threads = thread_flags(source)
    found = using or compiler()
    if found.defines("__AVX2__") and not found.defines("__clang__"):
        flags += ("-mno-avx256-split-unaligned-store",)  # GCC splits them for some CPUs
    library = _compile(found, source, ("-fPIC", *flags, *threads), ("-shared", "-lm"))
    if is_parallel(source) and not threads:
        warn(
            f"`{compiler().command[0]}` has no OpenMP, so parallel loops run on one thread."
            f" {INSTALL_OPENMP}"
        )
    return library


@functools.cache
def openmp_probe(found: Compiler) -> ctypes.CDLL | None:
    """OPENMP_PROBE, loaded.

    It is None if the compiler refuses -fopenmp, or if its OpenMP runtime is missing.
    """
    try:
        return ctypes.CDLL(str(_compile(found, OPENMP_PROBE, ("-fPIC", "-fopenmp"), ("-shared",))))
    except (CompilerError, OSError):
        return None


def is_parallel(source: str) -> bool:
    return "#pragma omp" in source


def thread_flags(source: str) -> tuple[str, ...]:
    """What makes a source's parallel loops run on threads, if it has any and the compiler can."""
    return ("-fopenmp",) if is_parallel(source) and openmp_probe(compiler()) else ()
