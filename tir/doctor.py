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
from tir.codegen.c.host import host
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


def examine() -> bool:
    """Prints a line for each finding, and says whether C kernels work."""
    print(
        f"tir-scheduler in {os.path.dirname(tir.__file__)}, Python {platform.python_version()},"
        f" {platform.platform()}\n"
    )
    _report(
        "Cache",
        _cache,
        f"Set $TIR_CACHE_DIR to a folder that can be written, in place of {cache_folder()}.",
    )
    with _empty_cache():
        if works := _report("C compiler", _c_compiler, toolchain.INSTALL["C"]):
            _report("Vectors", _vectors)
            _report(
                "OpenMP",
                _openmp,
                f"Without it, `parallel` loops run on one thread. {toolchain.INSTALL_OPENMP}",
            )
            _report(
                "Sanitizers",
                _sanitizers,
                "`sanitize=True` needs them. Use GCC, or for Clang: apt install libclang-rt-dev",
            )
        _report(
            "C++ compiler", _cxx_compiler, f"Emulated CUDA needs it. {toolchain.INSTALL['C++']}"
        )
        _report(
            "NVRTC",
            _nvrtc,
            "Kernels for a card need it: pip install '.[cuda]', or '.[cuda12]' for a driver older"
            " than 580",
        )
    _report("GPU", _gpu, "Without one, CUDA kernels run on the CPU with `emulate=True`.")
    for extra, packages in EXTRAS.items():
        _report(f"[{extra}]", functools.partial(_versions, packages), f"pip install '.[{extra}]'")
    print(f"\nKernels for the CPU {'work' if works else 'cannot be built'}.")
    return works


def _report(name: str, probe: Callable[[], str], advice: str = "") -> bool:
    try:
        finding = probe()
    except (Error, OSError) as error:
        lines = str(error).splitlines()
        # Of a compiler's failure, its own complaint says more than the command.
        cause = next(
            (line for line in lines[1:] if re.search("error|cannot|unrecognized", line)), lines[0]
        )
        print(f"missing  {name:<13} {cause.partition(' Install ')[0]}\n{'':<23}{advice}")
        return False
    print(f"ok       {name:<13} {finding}")
    return True


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """So that nothing passes only because it was built before, or fails only because the cache
    cannot be written.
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
    tempfile.TemporaryFile(
        dir=next(one for one in (folder, *folder.parents) if one.exists())
    ).close()
    sizes = [path.stat().st_size for path in folder.glob("*") if path.is_file()]
    return (
        f"{folder} ({len(sizes)} files, {sum(sizes) / 1e6:.1f} MB; $TIR_CACHE_DIR moves it, and"
        " deleting it is safe)"
    )


def _version_of(found: toolchain.Compiler) -> str:
    macros = dict(re.findall(r"#define (\w+) (\d+)", found.macros))
    name, parts = (
        ("Clang", ("clang_major", "clang_minor"))
        if found.defines("__clang__")
        else ("GCC", ("GNUC", "GNUC_MINOR"))
    )
    return (
        f"{name} {'.'.join(macros.get(f'__{part}__', '?') for part in parts)}"
        f" (`{shlex.join(found.command)}`)"
    )


def _c_compiler() -> str:
    validate(tir.parse(PROGRAM), lambda a: 2 * a)
    return _version_of(toolchain.compiler())


def _vectors() -> str:
    found = host()
    caches = ", ".join(
        f"L{level} {size >> 10} KiB" for level, size in enumerate(found.cache_bytes, 1)
    )
    return f"{8 * found.vector_bytes} bits, {found.vector_registers} registers; caches {caches}"


def _openmp() -> str:
    if (probe := toolchain.openmp_probe(toolchain.compiler())) is None:
        raise BuildError("the C compiler refuses -fopenmp, or its OpenMP runtime cannot be loaded")
    count = probe.threads()
    return f"{count} thread{'s' * (count != 1)} ($OMP_NUM_THREADS sets them)"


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
    if isinstance(found := driver._probe(0), str):
        raise BuildError(found)
    if build(tir.parse(PROGRAM), "cuda")(np.ones(4, np.float32)).tolist() != [2] * 4:
        raise BuildError(f"the {found.name} gives a wrong result")
    return f"{found.name}, {found.architecture}, {found.multiprocessors} multiprocessors"


def _versions(packages: tuple[str, ...]) -> str:
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    except importlib.metadata.PackageNotFoundError as error:
        raise BuildError(f"{error.name} is not installed") from None
