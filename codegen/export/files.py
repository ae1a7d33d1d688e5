"""Joins a kernel's source, the headers that it includes and its public functions in one file."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tir.codegen.c.toolchain import FLAGS, compiler, is_parallel, thread_flags
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.scalars import CudaNames
from tir.codegen.export.constants import Constants
from tir.codegen.export.header import header_lines
from tir.codegen.export.interface import Interface, PublicNames
from tir.codegen.targets import as_target
from tir.errors import BuildError
from tir.ir.program import Program
from tir.ir.tree import all_names
from tir.running.arguments import Signature
from tir.targets.target import Target

HERE = Path(__file__).resolve().parent
MARK = "// Exported by tir-scheduler"  # every exported file starts with it
DATA_MARK = f"{MARK}.".ljust(63).encode() + b"\n"  # data.h skips these 64 bytes
INCLUDE = re.compile(r'(?m)^#include "(.+)".*\n')
# The first declaration decides the linkage, so the library's two functions become private.
PRIVATE_ENTRY = """static int tir_entry(void* const*, const long long*, char*);
static double tir_scratch_bytes(const long long*);
"""


class Exported(NamedTuple):
    source: Path
    header: Path
    flags: tuple[str, ...]  # for the C compiler, or for nvcc

    @property
    def data(self) -> Path | None:
        """The file of constants, if they are too large for the source."""
        path = _data_path(self.source)
        return path if path.exists() else None


class _Section(NamedTuple):
    """A stretch of the exported source."""

    text: str
    folder: Path = HERE  # where the headers that it includes are


def export(
    signature: Signature,
    code: str | Module,
    folder: str | os.PathLike[str],
    name: str | None,
    target: Target | None = None,
) -> Exported:
    """`code` is a C kernel's source, or a CUDA kernel's module.

    `target` is what it was built for: by default this CPU, or the module's architecture.
    """
    if target is None:
        target = as_target("c" if isinstance(code, str) else f"cuda:{code.architecture}")
    program = signature.program
    stem = _stem(program.name if name is None else name)
    if not isinstance(folder, str | os.PathLike):
        raise BuildError(f"export takes the path of a folder, not a {type(folder).__name__}")
    place = Path(folder).expanduser()
    if isinstance(code, Module):
        source, host_code = place / f"{stem}.cu", code.host
        sections, flags = _cuda_sections(program, code), _cuda_flags(code.architecture)
        advice = _cuda_advice(source, flags)
    else:
        source, host_code = place / f"{stem}.c", code
        sections, flags = _c_sections(code), _c_flags(code, target)
        advice = _c_advice(source, flags, target, is_parallel(code))

    constants = Constants(program, stem)
    if constants.need_a_file:
        advice.append(f"Its constants are in {_data_path(source).name}, which must lie beside it.")
    interface = Interface(signature, stem, target.is_gpu)
    sections.append(_Section(_text(['#include "checks.h"', *constants.definition()])))
    seen: set[Path] = set()
    parts = [
        f"{MARK}. {stem}.h says how to compile and call it. The kernel follows the support code.\n",
        *(_with_headers(section, seen) for section in sections),
        f'#include "{stem}.h"\n',
        _text(interface.definitions(constants)),
    ]
    has_checks = "&tir_fault" in host_code or "tir_read_fault" in host_code
    header = place / f"{stem}.h"
    files: dict[Path, str | bytes | None] = {
        source: "\n".join(parts),
        header: _text([f"{MARK}.", *header_lines(interface, has_checks, advice)]),
        _data_path(source): DATA_MARK + constants.data if constants.need_a_file else None,
    }
    _write(place, files)
    return Exported(source, header, flags)


def _stem(name: object) -> str:
    """The start of the files' and the functions' names."""
    if not isinstance(name, str) or not name.isidentifier():
        raise BuildError(
            f"the name of an exported kernel is an identifier, such as 'matmul', not {name!r}"
        )
    return PublicNames()[f"{name}_run"].removesuffix("_run")


def _data_path(source: Path) -> Path:
    return source.with_name(f"{source.name}.bin")


def _text(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _c_sections(source: str) -> list[_Section]:
    return [
        _Section('#include "prelude.h"\n' + PRIVATE_ENTRY),
        _Section(source, HERE.parent / "c"),
    ]


def _c_flags(source: str, target: Target) -> tuple[str, ...]:
    cpu = target.flags or [word for word in compiler().command[1:] if word.startswith("-m")]
    return (*(flag for flag in FLAGS if flag != "-pipe"), *cpu, *thread_flags(source))


def _c_advice(source: Path, flags: Sequence[str], target: Target, has_threads: bool) -> list[str]:
    advice = [
        "Compile it as C or C++, with GCC or Clang, and link with -lm:",
        f"  cc {' '.join(flags)} -c {source.name}",
        "The results rely on -fwrapv and on the absence of -ffast-math.",
    ]
    if target.flags:
        advice.append(f"It was built for the target {target}, which those flags select.")
    else:
        advice.append("Name the CPU that will run it in -march or -mcpu.")
    if has_threads:
        advice.append(
            "It runs on threads if it is compiled and linked with -fopenmp."
            " Scratch memory may grow with them."
        )
    return advice


def _cuda_sections(program: Program, module: Module) -> list[_Section]:
    # nvcc includes much of the C library, unasked, and any name of the program may be one of its
    # macros.
    names = sorted(name for name in all_names(program) if name.isidentifier())
    undefine = [f"#undef {name}" for name in names if CudaNames()[name] == name]
    device = module.device.replace('extern "C" __global__', "static __global__")
    kernels = ", ".join(f"(const void*){kernel}" for kernel in module.kernels) or "nullptr"
    host = module.host.replace('#include "host.h"\n', "").replace("TIR_EXPORT ", "")
    return [
        _Section('#include "prelude.cuh"\n' + _text(undefine)),
        _Section(device, HERE.parent / "cuda"),
        _Section(f"static const void* const tir_kernels[] = {{{kernels}}};\n"),
        _Section('#include "runtime.cuh"\n' + PRIVATE_ENTRY),
        _Section(host),
    ]


def _cuda_flags(architecture: str) -> tuple[str, ...]:
    """They add PTX, which the driver compiles for a newer card. That of sm_90a fits no other."""
    # With a plain -arch=sm_90a, nvcc would also make code for sm_90, which lacks its instructions.
    virtual = architecture.replace("sm", "compute")
    codes = [f"-gencode=arch={virtual},code={code}" for code in (architecture, virtual)]
    return "-std=c++17", "-O2", "--fmad=false", *codes


def _cuda_advice(source: Path, flags: Sequence[str]) -> list[str]:
    return [
        "Compile it with CUDA 12.5 or later, and without --use_fast_math:",
        f"  nvcc {' '.join(flags)} -c {source.name}",
    ]


def _with_headers(section: _Section, seen: set[Path]) -> str:
    """The text, with each of this project's headers in place of the first line that includes it.

    The includes of users' intrinsics stay.
    """

    def contents(include: re.Match[str]) -> str:
        path = (section.folder / include[1]).resolve()
        if not path.is_relative_to(HERE.parent) or not path.is_file():
            return include[0]
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text(encoding="utf-8").replace("#pragma once\n", "")
        return _with_headers(_Section(text, path.parent), seen) + "\n"

    return re.sub(r"\n{3,}", "\n\n", INCLUDE.sub(contents, section.text))


def _is_foreign(path: Path) -> bool:
    """Whether a file is there that no export wrote."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) != MARK.encode()


def _write(folder: Path, files: Mapping[Path, str | bytes | None]) -> None:
    """No file appears until all are whole, and only an earlier export is replaced.

    Where the contents are None, an earlier export's file is removed.
    """
    try:
        for path in filter(_is_foreign, files):
            raise BuildError(
                f"{path} exists, and is not an earlier export;"
                " choose another folder, or another name="
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".exporting-") as work:
            for path, contents in files.items():
                if isinstance(contents, str):
                    Path(work, path.name).write_text(contents, encoding="utf-8")
                elif contents is not None:
                    Path(work, path.name).write_bytes(contents)
            for path, contents in files.items():
                if contents is None:
                    path.unlink(missing_ok=True)
                else:
                    Path(work, path.name).replace(path)
    except (OSError, ValueError) as error:
        raise BuildError(f"the kernel cannot be exported to {folder}: {error}") from None
