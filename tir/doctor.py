"""What this machine has for building and running kernels.

Each finding comes from trying the thing.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

import tir
from tir.codegen import build, validate
from tir.codegen.c import toolchain
from tir.codegen.c.host import host_cpu
from tir.codegen.cache import cache_folder
from tir.codegen.cuda import driver, nvrtc
from tir.errors import BuildError, Error

EXTRAS = {
    "jax": ("jax",),
    "plot": ("matplotlib",),
    "tune": ("optuna", "tqdm"),
    "ray": ("ray",),
    "test": ("pytest", "hypothesis", "pytest-xdist"),
    "tutorials": ("ipykernel", "nbconvert", "torch", "transformers"),
}
PROGRAM = "def double(A: f32[4], B: f32[4]):\n    for i in range(4):\n        B[i] = 2 * A[i]"
ADVICE = {
    "OpenMP": f"Without it, `parallel` loops run on one thread. {toolchain.INSTALL_OPENMP}",
    "Sanitizers": "`sanitize=True` needs them. Use GCC, or for Clang: apt install libclang-rt-dev",
    "C++ compiler": f"Emulated CUDA needs it. {toolchain.INSTALL['C++']}",
    "NVRTC": "Kernels for a card need it: pip install '.[cuda]',"
    " or '.[cuda12]' for a driver older than 580",
    "GPU": "Without one, CUDA kernels run on the CPU with `emulate=True`.",
}


def examine() -> bool:
    """Prints a line for each finding, and says whether C kernels work."""
    folder, python = os.path.dirname(tir.__file__), platform.python_version()
    print(f"tir-scheduler in {folder}, Python {python}, {platform.platform()}\n")
    move = f"Set $TIR_CACHE_DIR to a folder that can be written, in place of {cache_folder()}."
    _report("Cache", _cache, move)
    with _empty_cache():
        works = _report("C compiler", _c_compiler, toolchain.INSTALL["C"])
        if works:
            _report("Vectors", _vectors)
            _report("OpenMP", _openmp)
            _report("Sanitizers", _sanitizers)
        _report("C++ compiler", _cxx_compiler)
        _report("NVRTC", _nvrtc)
    _report("GPU", _gpu)
    for extra, packages in EXTRAS.items():
        _report(f"[{extra}]", functools.partial(_versions, packages), f"pip install '.[{extra}]'")
    print(f"\nKernels for the CPU {'work' if works else 'cannot be built'}.")
    return works


def _report(name: str, probe: Callable[[], str], advice: str = "") -> bool:
    """Prints what the probe finds, or why it fails and what to do. Says whether it passed."""
    try:
        finding = probe()
    except (Error, OSError) as error:
        first, *rest = str(error).splitlines()
        # Of a compiler's failure, its own complaint says more than the command.
        complaints = [line for line in rest if re.search("error|cannot|unrecognized", line)]
        cause = complaints[0] if complaints else first
        print(f"missing  {name:<13} {cause.partition(' Install ')[0]}")
        print(f"{'':<23}{advice or ADVICE.get(name, '')}")
        return False
    print(f"ok       {name:<13} {finding}")
    return True


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """Swaps the cache for a new one.

    Then nothing passes because it was built before, or fails because the cache cannot be written.
    """
    before = os.environ.get("TIR_CACHE_DIR", "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TIR_CACHE_DIR"] = folder
        try:
            yield
        finally:
            os.environ["TIR_CACHE_DIR"] = before


def _cache() -> str:
    folder = cache_folder()
    nearest = next(one for one in (folder, *folder.parents) if one.exists())
    tempfile.TemporaryFile(dir=nearest).close()  # it raises if the cache cannot be written
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    contents = f"{len(sizes)} files, {sum(sizes) / 1e6:.1f} MB"
    return f"{folder} ({contents}; $TIR_CACHE_DIR moves it, and deleting it is safe)"


def _version_of(found: toolchain.Compiler) -> str:
    macros = dict(re.findall(r"#define (\w+) (\d+)", found.macros))
    if found.defines("__clang__"):
        name, parts = "Clang", ("__clang_major__", "__clang_minor__")
    else:
        name, parts = "GCC", ("__GNUC__", "__GNUC_MINOR__")
    version = ".".join(macros.get(part, "?") for part in parts)
    return f"{name} {version} (`{shlex.join(found.command)}`)"


def _c_compiler() -> str:
    validate(tir.parse(PROGRAM), lambda a: 2 * a)
    return _version_of(toolchain.compiler())


def _vectors() -> str:
    cpu = host_cpu()
    levels = enumerate(cpu.cache_bytes, 1)
    caches = ", ".join(f"L{level} {size >> 10} KiB" for level, size in levels)
    return f"{8 * cpu.vector_bytes} bits, {cpu.vector_registers} registers; caches {caches}"


def _openmp() -> str:
    probe = toolchain.openmp_probe(toolchain.compiler())
    if probe is None:
        raise BuildError("the C compiler refuses -fopenmp, or its OpenMP runtime cannot be loaded")
    count = probe.threads()
    threads = "1 thread" if count == 1 else f"{count} threads"
    return f"{threads} ($OMP_NUM_THREADS sets them)"


def _sanitizers() -> str:
    validate(tir.parse(PROGRAM), lambda a: 2 * a, sanitize=True)
    return "AddressSanitizer and UBSan"


def _cxx_compiler() -> str:
    toolchain.compile_cxx("#include <numeric>\nint main() { return std::gcd(0, 0); }")
    return _version_of(toolchain.cxx_compiler())


def _nvrtc() -> str:
    nvrtc.compile_cubin('#include "tir.cuh"\n', "sm_80")
    return ".".join(map(str, importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()[1:]))


def _gpu() -> str:
    found = driver.card()
    if found is None:
        raise BuildError(str(driver.why_no_card()))
    if build(tir.parse(PROGRAM), "cuda")(np.ones(4, np.float32)).tolist() != [2] * 4:
        raise BuildError(f"the {found.name} gives a wrong result")
    return f"{found.name}, {found.architecture}, {found.multiprocessors} multiprocessors"


def _versions(packages: tuple[str, ...]) -> str:
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    except importlib.metadata.PackageNotFoundError as error:
        raise BuildError(f"{error.name} is not installed") from None
