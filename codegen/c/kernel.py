"""A compiled program, and calling it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tir.codegen.benchmark import Timing, Trial, benchmark
from tir.codegen.c.emit import emit
from tir.codegen.c.host import compiler_for, host_cpu
from tir.codegen.c.toolchain import HERE, compile_library
from tir.codegen.export import Exported, export
from tir.codegen.lower import lower
from tir.codegen.nodes import BAD_SIZES, TOO_LARGE
from tir.errors import BuildError, CallError
from tir.ir.dtypes import f32, f64, i32, i64
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature, evaluate
from tir.targets.target import Target

UNUSUAL, NO_MEMORY = -1, -2  # as in call.c, and so are the kinds
SCALAR_KINDS = {(f32, float): 2, (f64, float): 3, (i32, int): 4, (i64, int): 5}
MOST_PLANS = 1024


def _load(path: Path, loader: type[ctypes.CDLL]) -> ctypes.CDLL:
    try:
        return loader(str(path))
    except OSError as error:
        raise BuildError(f"a compiled library cannot be loaded: {error}") from None


@functools.cache
def _caller() -> ctypes.CDLL:
    flags = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    library = _load(
        compile_library((HERE / "call.c").read_text(encoding="utf-8"), "-O1", *flags), ctypes.PyDLL
    )
    library.tir_bind.argtypes, library.tir_bind.restype = [ctypes.py_object], ctypes.py_object
    library.tir_launch.argtypes, library.tir_launch.restype = (
        [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ssize_t],
        ctypes.c_long,
    )
    return library


class Kernel:
    """Call it with the program's arguments.

    Outputs at the end may be left out; they are then allocated and returned.
    """

    def __init__(self, program: Program, target: Target | None = None) -> None:
        self.program, self._signature = program, Signature(program)
        self.target = target or host_cpu()
        self.source, self._path = self._compiled()
        self._library = _load(self._path, ctypes.CDLL)
        self._library.tir_scratch_bytes.restype = ctypes.c_double
        self._plans: dict[bytes, bytes | tuple[Any, ...]] = {}
        self._call = _caller().tir_bind((self._plans, np.ndarray))

    def _compiled(self) -> tuple[str, Path]:
        """The source, and a library that exports what `Entry` describes."""
        source = emit(lower(self.program, self.target.vector_bytes), self._signature.sizes)
        return source, compile_library(source, using=compiler_for(self.target))

    def _sanitized(self, *flags: str) -> Path:
        """Another build of the library, which only a process built with the same flags can load."""
        return compile_library(self.source, *flags, using=compiler_for(self.target))

    def __call__(self, /, *args: Any, **sizes: int) -> Any:
        found = UNUSUAL if sizes else self._call(*args)
        if not found and found == 0:
            return None
        if type(found) is tuple:
            outputs = [allocate(shape, dtype) for allocate, shape, dtype in found]
            self(*args, *outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        if type(found) is int and found != UNUSUAL:
            raise self._failure(found)
        return self._checked_call(args, sizes, found if type(found) is bytes else None)

    def scratch_bytes(self, /, **sizes: int) -> int:
        """The memory that a call needs for temporaries at these sizes, with all its threads."""
        return int(
            self._library.tir_scratch_bytes(
                words(self._size_list(self._signature.solve({}, sizes)))
            )
        )

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> Exported:
        """Writes `<name>.c` (or `.cu`) and `<name>.h`, with the functions `<name>_run` and
        `<name>_scratch_bytes`.

        The name is the program's unless one is given. The files need nothing of this project.
        """
        return export(
            self._signature, getattr(self, "module", self.source), self.target, folder, name
        )

    def benchmark(
        self, /, *args: Any, seconds: float = 0.5, flops: float | None = None, **sizes: int
    ) -> Timing:
        """Times calls for about `seconds`, on the arguments of a call, or on random ones of these
        sizes. None is changed.

        `flops` replaces the count of operations that the program gives.
        """
        return benchmark(self._signature, self._trial, args, sizes, seconds, flops)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.program, self.target if self.target.flags else None)

    def __repr__(self) -> str:
        return (
            "<kernel"
            f" {self.program.name}({', '.join(param.name for param in self.program.params)})>"
        )

    def _repr_html_(self) -> str:
        from tir.ir.listing import source_listing

        return source_listing(self.source).folded(repr(self))

    def _size_list(self, sizes: Mapping[str, int]) -> list[int]:
        for buffer in self.program.temporaries:
            if any(evaluate(extent, sizes) >= 2**62 for extent in buffer.shape):
                raise CallError(f"temporary {buffer.name} is too large at these sizes")
        return [sizes[name] for name in self._signature.sizes]

    def _plan(self, kinds: Sequence[int], sizes: Mapping[str, int]) -> bytes:
        functions = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (self._library.tir_entry, self._library.tir_scratch_bytes)
        )
        return words([*functions, *kinds, *self._size_list(sizes)])

    @contextlib.contextmanager
    def _trial(self, args: Sequence[Any], given: Mapping[str, int]) -> Iterator[Trial]:
        signature, params = self._signature, self.program.params
        if hasattr(self, "module"):  # a kernel for a card has a trial of its own
            raise CallError(
                "an emulated kernel cannot be benchmarked: its time on the CPU says nothing of its"
                " time on a card"
            )
        arrays, sizes = signature.bind(args, given)
        dense = [
            (
                np.array(array, param.dtype.dtype, order="C")
                if param.name in signature.written
                else np.require(array, param.dtype.dtype, ["C", "A"])
            )
            for param, array in zip(params, arrays, strict=True)
        ]
        updated = [
            at
            for at, param in enumerate(params)
            if param.name in signature.written - signature.pure_outputs.keys()
        ]
        plan, pointers = (
            self._plan([UNUSUAL] * len(dense), sizes),
            words([array.ctypes.data for array in dense]),
        )
        launch = functools.partial(_caller().tir_launch, plan, pointers, len(dense))

        def run() -> None:
            if status := launch():
                raise self._failure(status)

        def restore() -> None:
            for at in updated:
                dense[at][...] = arrays[at]

        # Updated again and again, floats may drift to denormals, which are slow.
        yield Trial(sizes, run, lambda: None, restore, may_batch=not updated)

    def _checked_call(
        self, args: Sequence[Any], given: Mapping[str, int], key: bytes | None
    ) -> Any:
        signature, params = self._signature, self.program.params
        arrays, sizes = signature.bind(args, given)
        signature.tell_autograd(args)
        dense = [
            np.require(array, param.dtype.dtype, ["C", "A"])
            for param, array in zip(params, arrays, strict=True)
        ]
        kinds = [
            (
                int(param.name in signature.written)
                if isinstance(param, Buffer)
                else SCALAR_KINDS.get((param.dtype, type(arg)), UNUSUAL)
            )
            for param, arg in zip(params, (*args, *arrays[len(args) :]), strict=True)
        ]
        plan = self._plan(kinds, sizes)
        if status := _caller().tir_launch(
            plan, words([array.ctypes.data for array in dense]), len(dense)
        ):
            raise self._failure(status)
        for param, array, copy in zip(params, arrays, dense, strict=True):
            if param.name in signature.written and copy is not array:
                array[...] = copy
        if (
            key is not None
            and UNUSUAL not in kinds
            and all(copy is array for copy, array in zip(dense, arrays, strict=True))
        ):
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            made = zip(params[len(args) :], arrays[len(args) :], strict=True)
            self._plans[key] = (
                tuple(
                    (
                        np.empty if signature.pure_outputs[param.name] else np.zeros,
                        array.shape,
                        array.dtype,
                    )
                    for param, array in made
                )
                or plan
            )
        return signature.results(args, arrays)

    def _failure(self, status: int) -> CallError:
        if status == NO_MEMORY:
            return CallError(
                "there is not enough memory for the kernel's temporaries at these sizes"
            )
        if status == BAD_SIZES:
            return CallError(
                "at these sizes, an integer that the program computes is too large; nothing has"
                " been written"
            )
        if status == TOO_LARGE:
            return CallError(
                "an integer needs more than 128 bits, or a loop's variable more than 64; the"
                " outputs hold nothing meaningful"
            )
        return CallError(
            f"an index of {list(self.program.buffers)[status - 1]} is out of bounds; the outputs"
            " hold nothing meaningful"
        )


def words(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)
