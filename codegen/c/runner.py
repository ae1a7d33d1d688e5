"""Compiles a program for the CPU, and calls it through call.c."""

import contextlib
import ctypes
import functools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tir.codegen.c.emit import emit
from tir.codegen.c.host import compiler_for, host_cpu
from tir.codegen.c.toolchain import HERE, compile_library
from tir.codegen.lower import lower
from tir.codegen.runner import MOST_SHAPES_KEPT, UNUSUAL, Repeatable, Runner, load, words
from tir.ir.dtypes import f32, f64, i32, i64
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature
from tir.running.arrays import Array, allocator, library_among, library_of
from tir.targets.target import Target

# The kinds of argument, as in call.c. It converts only these Python numbers to these types.
INPUT, OUTPUT = 0, 1
SCALAR_KINDS = {(f32, float): 2, (f64, float): 3, (i32, int): 4, (i64, int): 5}


@functools.cache
def _caller() -> ctypes.CDLL:
    """call.c, loaded."""
    flags = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()
    source = (HERE / "call.c").read_text(encoding="utf-8")
    library = load(compile_library(source, "-O1", *flags), ctypes.PyDLL)
    library.tir_bind.argtypes = [ctypes.py_object]
    library.tir_bind.restype = ctypes.py_object
    library.tir_launch.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ssize_t]
    library.tir_launch.restype = ctypes.c_long
    library.tir_know_jax.argtypes = library.tir_know_torch.argtypes = [ctypes.py_object]
    return library


@functools.cache
def _introduce(array_type: type) -> None:
    """Tells call.c how to read a framework's arrays, unless they are of a subclass."""
    torch = sys.modules.get("torch")
    if array_type.__name__ == "ArrayImpl":
        _caller().tir_know_jax(array_type)
    elif torch and hasattr(array_type, "__dlpack_c_exchange_api__"):  # since PyTorch 2.10
        types = torch.Tensor, torch.nn.Parameter
        tests = operator.attrgetter("requires_grad"), torch.Tensor.is_neg, torch.is_grad_enabled
        exchange = torch.Tensor.__dlpack_c_exchange_api__
        _caller().tir_know_torch((*types, *tests, torch._C._increment_version, exchange))


class CRunner(Runner):
    """A call that passes the checks leaves a plan, by which call.c runs the next such call."""

    def __init__(
        self, program: Program, target: Target | None = None, source: str | None = None
    ) -> None:
        """`source` is that of an earlier runner for the same program and target."""
        signature, target = Signature(program), target or host_cpu()
        source = source or emit(lower(program, target.vector_bytes), signature.sizes)
        path = compile_library(source, using=compiler_for(target))
        super().__init__(signature, target, source, path)
        self._constant_table = np.array(self.constant_addresses, np.uint64)
        # By call.c's key: a plan, and a function that allocates each output that is left out.
        self._plans: dict[bytes, tuple[Any, ...]] = {}
        self.shortcut = _caller().tir_bind((self._plans, np.ndarray))

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel for the CPU at hand is built again for the CPU that unpickles it."""
        return CRunner, (self.program, None if self.target == host_cpu() else self.target)

    def sanitized(self, *flags: str) -> Path:
        return compile_library(self.source, *flags, using=compiler_for(self.target))

    def call(self, args: Sequence[Any], given: Mapping[str, int], key: bytes | None) -> Any:
        arrays, sizes = self.signature.bind(args, given)
        self.signature.tell_autograd(args)
        left_out = arrays[len(args) :]
        kinds = self._kinds([*args, *left_out])
        plan, dense = self._plan(kinds, sizes), self._dense(arrays)
        self._launch(plan, _addresses(dense), len(dense))
        self.copy_back(arrays, dense)
        has_copies = any(copy is not array for copy, array in zip(dense, arrays, strict=True))
        if key is not None and UNUSUAL not in kinds and not has_copies:
            if len(self._plans) >= MOST_SHAPES_KEPT:
                self._plans.clear()
            self._plans[key] = plan, *self._allocators(args, left_out)
        types: set[type] = {type(arg) for arg in args if library_of(arg)}
        for array_type in types:
            _introduce(array_type)
        return self.signature.results(args, arrays)

    @contextlib.contextmanager
    def repeatable(self, args: Sequence[Any], given: Mapping[str, int]) -> Iterator[Repeatable]:
        arrays, sizes = self.signature.bind(args, given)
        dense, updated = self._dense(arrays), []
        for at, param in enumerate(self.program.params):
            if param.name in self.signature.written:
                dense[at] = dense[at].copy()
                if param.name not in self.signature.pure_outputs:
                    updated.append(at)
        plan = self._plan([UNUSUAL] * len(dense), sizes)
        launch = functools.partial(_caller().tir_launch, plan, _addresses(dense), len(dense))

        def run() -> None:
            if status := launch():
                raise self.failure(status)

        def restore() -> None:
            for at in updated:
                dense[at][...] = arrays[at]

        # Updated again and again, floats may drift to denormals, which are slow.
        yield Repeatable(sizes, run, lambda: None, restore, may_batch=not updated)

    def _launch(self, plan: bytes, addresses: bytes, count: int) -> None:
        if status := _caller().tir_launch(plan, addresses, count):
            raise self.failure(status)

    def _dense(self, arrays: Sequence[Array]) -> list[Array]:
        """Each array, or a copy of it if it is not contiguous, aligned and in native byte order."""
        pairs = zip(self.program.params, arrays, strict=True)
        return [np.require(array, param.dtype.dtype, ["C", "A"]) for param, array in pairs]

    def _kinds(self, args: Sequence[Any]) -> list[int]:
        kinds = []
        for param, arg in zip(self.program.params, args, strict=True):
            if isinstance(param, Buffer):
                kinds.append(OUTPUT if param.name in self.signature.written else INPUT)
            else:
                kinds.append(SCALAR_KINDS.get((param.dtype, type(arg)), UNUSUAL))
        return kinds

    def _plan(self, kinds: Sequence[int], sizes: Mapping[str, int]) -> bytes:
        """The struct `Plan` of call.c."""
        functions = self.library.tir_entry, self.library.tir_scratch_bytes
        addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
        constants = self._constant_table.ctypes.data, len(self._constant_table)
        return words([*addresses, *constants, *kinds, *self.size_list(sizes)])

    def _allocators(self, args: Sequence[Any], outputs: Sequence[Array]) -> Iterator[Any]:
        for param, array in zip(self.program.params[len(args) :], outputs, strict=True):
            yield allocator(array, library_among(args), self.signature.pure_outputs[param.name])


def _addresses(arrays: Sequence[Array]) -> bytes:
    return words([array.ctypes.data for array in arrays])
