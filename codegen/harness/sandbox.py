"""Runs a kernel where it cannot hurt the caller. sandbox.c gives the protocol."""

import io
import os
import signal
import struct
import subprocess
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tir.codegen.c.toolchain import compile_executable
from tir.codegen.kernel import Kernel
from tir.codegen.runner import words
from tir.errors import ValidationError
from tir.running.arrays import Array

STRAYED = 3  # the exit status after a kernel has touched memory that it must not
STATUS_BYTES = 8
FILL = b"\xa5"
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def run_guarded(
    kernel: Kernel,
    args: Mapping[str, Array],
    sizes: Mapping[str, int],
    at_end: bool,
    sanitize: bool = False,
) -> dict[str, Array]:
    """What the kernel leaves in the arguments that it writes.

    With `at_end`, each buffer ends at a guard page. Without, it starts at one.
    """
    runner = kernel._runner
    written, size_list = runner.signature.written, runner.size_list(sizes)
    constant_names = (constant.name for constant in kernel.program.constants)
    buffers = {**args, **dict(zip(constant_names, runner.constants, strict=True))}
    message = [words([at_end, len(size_list), *size_list, len(buffers)])]
    # A card's memory comes in whole words, so an output's last word is filled up.
    fills = {name: FILL * (-args[name].nbytes % runner.word_bytes) for name in written}
    for name, array in buffers.items():
        data = array.tobytes() + fills.get(name, b"")
        message += [words([len(data), name in written]), data]

    flags = SANITIZERS if sanitize else ()
    source = Path(__file__).with_suffix(".c").read_text(encoding="utf-8")
    done = subprocess.run(
        [
            compile_executable(source, "-ldl", *flags),
            runner.sanitized(*flags) if sanitize else runner.path,
        ],
        input=b"".join(message),
        env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        check=False,
    )
    if done.returncode == STRAYED:
        number, offset = struct.unpack_from("2q", done.stdout)
        raise ValidationError(f"the kernel crashed: {_stray_access(buffers, number, offset)}")
    if done.returncode:
        complaint = done.stderr.decode(errors="replace")[:3000]
        raise ValidationError(f"the kernel crashed ({_cause(done.returncode)}) {complaint}".strip())
    (status,) = struct.unpack_from("q", done.stdout)
    if status:
        raise ValidationError(f"in the kernel, {runner.failure(status)}")
    outputs = {name: array for name, array in args.items() if name in written}
    return arrays_from_bytes(_without_fills(done.stdout[STATUS_BYTES:], outputs, fills), outputs)


def _without_fills(data: bytes, outputs: Mapping[str, Array], fills: Mapping[str, bytes]) -> bytes:
    parts, stream = [], io.BytesIO(data)
    for name, array in outputs.items():
        parts.append(stream.read(array.nbytes))
        if stream.read(len(fills[name])) != fills[name]:
            raise ValidationError(f"the kernel wrote past the end of {name}")
    return b"".join(parts)


def arrays_from_bytes(data: bytes, like: Mapping[str, Array]) -> dict[str, Array]:
    """Cuts the data into arrays with the names, shapes and types of `like`, in its order."""
    arrays, start = {}, 0
    for name, model in like.items():
        part = data[start : start + model.nbytes]
        arrays[name] = np.frombuffer(part, model.dtype).reshape(model.shape)
        start += model.nbytes
    return arrays


def _cause(exit_status: int) -> str | None:
    return signal.strsignal(-exit_status) if exit_status < 0 else f"exit status {exit_status}"


def _stray_access(buffers: Mapping[str, Array], number: int, offset: int) -> str:
    if number == len(buffers):
        return "it touched memory outside its temporaries"
    if not 0 <= number < len(buffers):
        return "it touched memory outside all its buffers"
    name, array = list(buffers.items())[number]
    if 0 <= offset < array.nbytes:
        return f"it wrote to its input {name}"
    return f"it touched element {offset // array.itemsize} of {name}, which has {array.size}"
