"""Runs a kernel where it cannot hurt the caller. sandbox.c gives the protocol."""

import os
import signal
import struct
import subprocess
from collections.abc import Mapping

import numpy as np

from tir.codegen.c.kernel import Kernel, words
from tir.codegen.c.toolchain import HERE, compile_cached
from tir.errors import ValidationError
from tir.running.arguments import Array

STRAYED = 3
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def run_guarded(
    kernel: Kernel,
    args: Mapping[str, Array],
    sizes: Mapping[str, int],
    at_end: bool,
    sanitize: bool = False,
) -> dict[str, Array]:
    """What the kernel leaves in the arguments that it writes.

    Each buffer ends at a guard page, or starts at one.
    """
    written, numbers = kernel._signature.written, kernel._size_list(sizes)
    message = [words([at_end, len(numbers), *numbers, len(args)])]
    for name, array in args.items():
        message += [words([array.nbytes, name in written]), array.tobytes()]
    flags = SANITIZERS if sanitize else ()
    sandbox = compile_cached((HERE / "sandbox.c").read_text(encoding="utf-8"), "-ldl", *flags)
    done = subprocess.run(
        [sandbox, kernel._sanitized(*flags) if sanitize else kernel._path],
        input=b"".join(message),
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        check=False,
    )
    if done.returncode == STRAYED:
        raise ValidationError(_stray(args, *struct.unpack_from("2q", done.stdout)))
    if done.returncode:
        cause = (
            signal.strsignal(-done.returncode)
            if done.returncode < 0
            else f"exit status {done.returncode}"
        )
        raise ValidationError(
            f"the kernel crashed ({cause}) {done.stderr.decode(errors='replace')[:3000]}".strip()
        )
    if status := struct.unpack_from("q", done.stdout)[0]:
        raise ValidationError(f"in the kernel, {kernel._failure(status)}")
    results, offset = {}, 8
    for name, array in args.items():
        if name in written:
            results[name] = np.frombuffer(
                done.stdout[offset : offset + array.nbytes], array.dtype
            ).reshape(array.shape)
            offset += array.nbytes
    return results


def _stray(args: Mapping[str, Array], number: int, offset: int) -> str:
    if not 0 <= number < len(args):
        return (
            "the kernel crashed: it touched memory outside"
            f" {'its temporaries' if number == len(args) else 'all its buffers'}"
        )
    name, array = list(args.items())[number]
    if 0 <= offset < array.nbytes:
        return f"the kernel crashed: it wrote to its input {name}"
    return (
        f"the kernel crashed: it touched element {offset // array.itemsize} of {name}, which has"
        f" {array.size}"
    )
