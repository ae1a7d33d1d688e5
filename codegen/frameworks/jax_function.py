"""Registers a kernel with `jax.ffi`."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tir.codegen.c.runner import CRunner
from tir.codegen.c.toolchain import compile_library
from tir.codegen.frameworks.function import Function, unpacked
from tir.codegen.nodes import BAD_SIZES, TOO_LARGE
from tir.codegen.runner import NO_MEMORY, load, words
from tir.errors import CallError
from tir.ir.program import Buffer

SCRATCH_ALIGNMENT = 4096  # as in jax_handler.c
_HANDLERS: dict[str, "_Handler"] = {}  # by name; XLA may call each for the rest of the process


def function_for(function: Function, backward: Function | None) -> Callable[..., Any]:
    call = _traceable(function)
    if backward is not None:
        function.check_backward(backward)
        call = _with_gradient(function, call, _traceable(backward))
    jitted = jax.jit(call)

    def checked(*inputs: Any) -> Any:
        function.check_count(inputs)
        return jitted(*inputs)

    checked.__name__ = function.name
    return checked


def _traceable(function: Function) -> Callable[..., Any]:
    if not isinstance(function.runner, CRunner):
        raise CallError("as_jax takes a kernel for a CPU; call one for a card outside jax.jit")
    name = f"tir_{function.digest}"
    if name not in _HANDLERS:
        _HANDLERS[name] = _Handler(name, function)
    written = _written(function)

    def call(*inputs: Any) -> Any:
        for param in function.params:
            if jax.dtypes.canonicalize_dtype(param.dtype.dtype) != param.dtype.dtype:
                raise CallError(
                    f"argument {param.name} is {param.dtype}, which needs jax_enable_x64"
                )
        sizes = function.sizes(inputs)
        if not all(isinstance(size, int) for size in sizes.values()):
            raise CallError("a kernel inside JAX needs shapes that are numbers")
        shapes = {one.name: function.signature.shape(one.name, sizes) for one in written}
        types = [jax.ShapeDtypeStruct(shapes[one.name], one.dtype.dtype) for one in written]
        pairs = zip(function.inputs, inputs, strict=True)
        operands = [
            x if isinstance(one, Buffer) else jnp.asarray(x, one.dtype.dtype) for one, x in pairs
        ]
        aliases = {function.inputs.index(one): written.index(one) for one in function.updated}
        for at, param in enumerate(written):
            if not function.signature.pure_outputs.get(param.name, True):  # it must start as zeros
                aliases[len(operands)] = at
                operands.append(jnp.zeros_like(types[at]))

        size_list = function.runner.size_list(sizes)
        needed = function.runner.scratch_to_allocate(size_list)
        scratch = jax.ShapeDtypeStruct((needed and needed + SCRATCH_ALIGNMENT,), np.uint8)
        run = jax.ffi.ffi_call(
            name, [*types, scratch], vmap_method="sequential", input_output_aliases=aliases
        )
        *results, _ = run(*operands, sizes=np.array([*size_list, 0], np.int64))
        return results[0] if len(results) == 1 else tuple(results)

    call.__name__ = function.name
    return call


def _written(function: Function) -> list[Any]:
    """JAX's arrays never change, so an argument that is updated is an input and a result."""
    return [param for param in function.params if param.name in function.signature.written]


def _with_gradient(
    function: Function, call: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    def pull_back(inputs: Sequence[Any], gradients: Any) -> tuple[Any, ...]:
        return function.input_gradients(backward, inputs, unpacked(gradients))

    differentiable = jax.custom_vjp(call)
    differentiable.defvjp(lambda *inputs: (call(*inputs), inputs), pull_back)
    return differentiable


class _Handler:
    """A copy of jax_handler.c for one kernel, and the tables that it points at."""

    def __init__(self, name: str, function: Function) -> None:
        runner, written = function.runner, _written(function)
        source = Path(__file__).with_name("jax_handler.c").read_text(encoding="utf-8")
        about = f"/* {name}, with JAX {jax.__version__} */\n"
        library = load(compile_library(about + source, f"-I{jax.ffi.include_dir()}"))

        places = [
            -1 - written.index(param) if param in written else function.inputs.index(param)
            for param in function.params
        ]
        statuses = [NO_MEMORY, BAD_SIZES, TOO_LARGE, *range(1, len(runner.program.buffers) + 1)]
        texts = {one: f"{function.name}: {runner.failure(one)}".encode() for one in statuses}
        least = min(statuses)
        messages = [texts.get(status) for status in range(least, max(statuses) + 1)]
        self._runner = runner
        self._places = np.array([*places, *runner.constant_addresses], np.int64)
        self._failures = (ctypes.c_char_p * len(messages))(*messages)

        functions = runner.library.tir_entry, runner.library.tir_scratch_bytes
        addresses = [ctypes.cast(one, ctypes.c_void_p).value or 0 for one in functions]
        failures = ctypes.addressof(self._failures) - least * ctypes.sizeof(ctypes.c_char_p)
        counts = len(places), len(runner.constants)
        fields = words([*addresses, *counts, self._places.ctypes.data, failures])
        (ctypes.c_char * len(fields)).in_dll(library, "tir_kernel").raw = fields
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.tir_handler), platform="cpu")
