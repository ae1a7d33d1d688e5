"""Puts a kernel's own source, the headers that it includes and its public functions into one
file.
"""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tir.codegen.c.toolchain import FLAGS, compiler, is_parallel, thread_flags
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.scalars import CudaNames
from tir.codegen.export.interface import Interface, PublicNames
from tir.errors import BuildError
from tir.ir.tree import all_names
from tir.running.arguments import Signature
from tir.targets.target import Target

HERE = Path(__file__).parent
MARK = "// Exported by tir-scheduler"
INCLUDE = re.compile(r'(?m)^#include "(.+)".*\n')
# The frame that `Entry` writes for Python's calls.
ENTRY = re.compile(
    r"(?m)^(?:TIR_EXPORT )?int tir_entry\(.*\n  return (\w+)\(.*\n}\n\n(?:TIR_EXPORT )?(?=f64"
    r" tir_scratch_bytes)"
)


class Exported(NamedTuple):
    source: Path
    header: Path
    flags: tuple[str, ...]  # for the C compiler, or for nvcc


def export(
    signature: Signature,
    code: str | Module,
    target: Target,
    folder: str | os.PathLike[str],
    name: str | None,
) -> Exported:
    """`code` is a C kernel's source, or a CUDA kernel's module."""
    name = signature.program.name if name is None else name
    if not isinstance(name, str) or not name.isidentifier():
        raise BuildError(
            f"the name of an exported kernel is an identifier, such as 'matmul', not {name!r}"
        )
    if not isinstance(folder, str | os.PathLike):
        raise BuildError(f"export takes the path of a folder, not a {type(folder).__name__}")
    stem, place = PublicNames()[f"{name}_run"].removesuffix("_run"), Path(folder).expanduser()
    host = code if isinstance(code, str) else code.host
    if (entry := ENTRY.search(host)) is None:
        raise BuildError("only a kernel that `build` made can be exported")
    host = f"{host[: entry.start()]}static {host[entry.end() :]}"
    interface = Interface(signature, stem, entry[1], is_cuda=isinstance(code, Module))
    if isinstance(code, str):
        source, (flags, compiling) = place / f"{stem}.c", _c_flags(host, target, stem)
        parts = [('#include "prelude.h"\n', HERE), (host, HERE.parent / "c")]
    else:
        source, (flags, compiling) = place / f"{stem}.cu", _cuda_flags(code.architecture, stem)
        kernels = ", ".join(f"(const void*){kernel}" for kernel in code.kernels)
        # nvcc includes much of the C library, unasked, and any name of the program may be one of
        # its macros.
        macros = [
            one
            for one in sorted(all_names(signature.program))
            if one.isidentifier() and CudaNames()[one] == one
        ]
        parts = [
            ('#include "prelude.cuh"\n', HERE),
            ("".join(f"#undef {one}\n" for one in macros), HERE),
            (
                code.device.replace('extern "C" __global__', "static __global__"),
                HERE.parent / "cuda",
            ),
            (
                (
                    "static const void* const tir_kernels[] ="
                    f' {{{kernels or "nullptr"}}};\n\n#include "runtime.cuh"\n'
                ),
                HERE,
            ),
            (host.replace('#include "host.h"\n', ""), HERE),
        ]
    seen: set[Path] = set()
    sections = [
        (
            f"{MARK}. {stem}.h says how to compile and call it. The kernel, {entry[1]}, follows the"
            " support code.\n"
        ),
        *(
            _inlined(text, base, seen)
            for text, base in [*parts, ('#include "checks.h"\n', HERE)]
            if text
        ),
        f'#include "{stem}.h"\n',
        "\n".join(interface.definitions()) + "\n",
    ]
    header = place / f"{stem}.h"
    declarations = [
        f"{MARK}.",
        *interface.header("&tir_fault" in host or "tir_read_fault" in host, compiling),
    ]
    _write(place, {source: "\n".join(sections), header: "\n".join(declarations) + "\n"})
    return Exported(source, header, flags)


def _c_flags(source: str, target: Target, stem: str) -> tuple[tuple[str, ...], list[str]]:
    machine = target.flags or [word for word in compiler().command[1:] if word.startswith("-m")]
    flags = (*(flag for flag in FLAGS if flag != "-pipe"), *machine, *thread_flags(source))
    compiling = [
        "Compile it as C or C++, with GCC or Clang, and link with -lm:",
        f"  cc {' '.join(flags)} -c {stem}.c",
        (
            "The results rely on -fwrapv and on the absence of -ffast-math. Name the CPU that will"
            " run it in -march or -mcpu."
        ),
    ]
    if is_parallel(source):
        compiling.append(
            "It runs on threads if it is compiled and linked with -fopenmp. Scratch memory may grow"
            " with them."
        )
    return flags, compiling


def _cuda_flags(architecture: str, stem: str) -> tuple[tuple[str, ...], list[str]]:
    # With a plain -arch=sm_90a, nvcc would also make code for sm_90, which lacks its instructions.
    flags = (
        "-std=c++17",
        "-O2",
        "--fmad=false",
        f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}",
    )
    return flags, [
        "Compile it with CUDA 12.5 or later, and without --use_fast_math:",
        f"  nvcc {' '.join(flags)} -c {stem}.cu",
    ]


def _inlined(text: str, base: Path, seen: set[Path]) -> str:
    """With the text of each of this project's headers where it is first included.

    Those of users' intrinsics stay.
    """

    def contents(include: re.Match[str]) -> str:
        path = (base / include[1]).resolve()
        if not path.is_relative_to(HERE.resolve().parent) or not path.is_file():
            return include[0]
        if path in seen:
            return ""
        seen.add(path)
        return (
            _inlined(
                path.read_text(encoding="utf-8").replace("#pragma once\n", ""), path.parent, seen
            )
            + "\n"
        )

    return re.sub(r"\n{3,}", "\n\n", INCLUDE.sub(contents, text))


def _write(folder: Path, files: Mapping[Path, str]) -> None:
    """No file appears until all are whole, and only an earlier export is replaced."""
    try:
        for path in files:
            if path.exists() and not path.read_bytes().startswith(MARK.encode()):
                raise BuildError(
                    f"{path} exists, and is not an earlier export; choose another folder, or"
                    " another name="
                )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-") as work:
            for path, text in files.items():
                Path(work, path.name).write_text(text, encoding="utf-8")
            for path in files:
                Path(work, path.name).replace(path)
    except (OSError, ValueError) as error:
        raise BuildError(f"the kernel cannot be exported to {folder}: {error}") from None
