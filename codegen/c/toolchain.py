"""Finds the C and C++ compilers, asks about the CPU, and keeps what is built on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import stat
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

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
LIBRARY_FLAGS = ("-shared", "-fPIC")
NAME_LENGTH = 40  # of a file in the cache, in hexadecimal digits


class CompilerError(BuildError):
    """The compiler ran, and refused its input or its flags."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]  # with the flags that select the CPU
    macros: str  # what it predefines for that CPU, its own version included

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros


def compiler(cpu_flags: tuple[str, ...] = ()) -> Compiler:
    """`$CC`, else `cc`, for the CPU that the flags select.

    With no flags it builds for this machine's CPU, unless `$CC` names another with -march or -mcpu.
    """
    return _probe(os.environ.get("CC", "").strip() or "cc", cpu_flags)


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
    return Compiler(tuple(command), _predefined_macros(command, "C++"))


@functools.cache
def _probe(setting: str, cpu_flags: tuple[str, ...]) -> Compiler:
    command = _split("CC", setting)
    own_choice = [word for word in command if word.startswith(("-march=", "-mcpu="))]
    if cpu_flags:
        command = [word for word in command if word not in own_choice] + list(cpu_flags)
    elif not own_choice:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        command.append("-march=native" if is_x86 else "-mcpu=native")
    found = Compiler(tuple(command), _predefined_macros(command, "C"))
    if not found.defines("__GNUC__"):
        raise BuildError(
            f"`{setting}` is not GCC or Clang, whose vector extensions the kernels use."
            f" {INSTALL['C']}"
        )
    if found.defines("__AVX512F__") and not cpu_flags:
        return Compiler((*command, "-mprefer-vector-width=512"), found.macros)
    return found


def _run(command: Sequence[str], language: str = "C") -> str:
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


def cache_folder() -> Path:
    return (
        Path(os.environ.get("TIR_CACHE_DIR") or platformdirs.user_cache_dir("tir-scheduler"))
        .expanduser()
        .absolute()
    )


@functools.cache
def _headers(folders: str) -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(HERE.parent.glob(f"{folders}/*.*h")))
    ).hexdigest()


def _name_by_contents(entry: Path, file: Path) -> str:
    """The name that a file must have in the cache.

    Damage changes it, as does the loss of the right to run the file.
    """
    is_executable = bool(file.stat().st_mode & stat.S_IXUSR)
    return hashlib.sha256(
        f"{entry.name} {is_executable} ".encode() + file.read_bytes()
    ).hexdigest()[:NAME_LENGTH]


def _intact_file(entry: Path) -> Path | None:
    """The file that an entry of the cache names, unless either is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
        name = entry.read_text(encoding="ascii")
        if name.isalnum() and _name_by_contents(entry, entry.with_name(name)) == name:
            return entry.with_name(name)
    return None


def cached(key: object, make: Callable[[Path], None], headers: str = "*") -> Path:
    """The file that `make` writes, in a folder of its own.

    It appears whole or not at all, however many processes build it.

    A file is named by a hash of its contents, and the key's entry holds that name. So a damaged one
    is noticed and made again; loading a truncated library would kill the process. `headers` names
    the folders whose headers it may include.
    """
    folder = cache_folder()
    entry = (
        folder
        / f"{hashlib.sha256(repr((key, _headers(headers))).encode()).hexdigest()[:NAME_LENGTH]}.entry"
    )
    if path := _intact_file(entry):
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder, prefix="building-") as work:
            made, new_entry = Path(work, "made"), Path(work, "entry")
            make(made)
            path = made.replace(folder / _name_by_contents(entry, made))
            new_entry.write_text(path.name, encoding="ascii")
            new_entry.replace(entry)
    except OSError as error:
        raise BuildError(
            f"the kernel cache {folder} cannot be written ({error.strerror}); set $TIR_CACHE_DIR to"
            " a folder that can"
        ) from None
    return path


def _compile(
    language: str, found: Compiler, source: str, before: Sequence[str], after: Sequence[str]
) -> Path:
    def make(made: Path) -> None:
        text = made.with_name("kernel.c" if language == "C" else "kernel.cpp")
        text.write_text(source, encoding="utf-8")
        _run([*found.command, *before, f"-I{HERE}", str(text), "-o", str(made), *after], language)

    return cached(
        (source, before, after, found), make, "c" if source.startswith('#include "tir.h"') else "*"
    )


def compile_cached(source: str, *flags: str) -> Path:
    """The file that the C compiler makes of a source."""
    return _compile("C", compiler(), source, FLAGS, flags)


def compile_cxx(source: str, *flags: str) -> Path:
    """The file that `$CXX`, else `c++`, makes of a source."""
    found = _probe_cxx(os.environ.get("CXX", "").strip() or "c++")
    if found.defines("__clang__"):
        # These two checks need Clang's runtime for C++, and the sandbox is a C program.
        flags += ("-fno-sanitize=function,vptr",)
    return _compile("C++", found, source, CXX_FLAGS, flags)


@functools.cache
def openmp_probe(found: Compiler) -> ctypes.CDLL | None:
    """OPENMP_PROBE, loaded.

    It is None if the compiler refuses -fopenmp, or if its OpenMP runtime is missing.
    """
    try:
        return ctypes.CDLL(
            str(_compile("C", found, OPENMP_PROBE, FLAGS, (*LIBRARY_FLAGS, "-fopenmp")))
        )
    except (CompilerError, OSError):
        return None


def is_parallel(source: str) -> bool:
    return "#pragma omp" in source


def thread_flags(source: str) -> tuple[str, ...]:
    """What makes a source's parallel loops run on threads, if it has any and the compiler can."""
    return ("-fopenmp",) if is_parallel(source) and openmp_probe(compiler()) else ()


def compile_library(source: str, *flags: str, using: Compiler | None = None) -> Path:
    threads = thread_flags(source)
    after = (*LIBRARY_FLAGS, *flags, *threads, "-lm")
    library = _compile("C", using or compiler(), source, FLAGS, after)
    if is_parallel(source) and not threads:
        warn(
            f"`{compiler().command[0]}` has no OpenMP, so parallel loops run on one thread."
            f" {INSTALL_OPENMP}"
        )
    return library
