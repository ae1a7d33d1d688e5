"""The data that a kernel is tested on, and its way into and out of the arguments' layouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tir.codegen.harness.compare import holds_floats
from tir.errors import ValidationError
from tir.ir.dtypes import DType
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature, evaluate
from tir.running.arrays import Array
from tir.running.interpreter import placement

Arrays = dict[str, Array]


def given_shapes(signature: Signature, given: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shapes of those of the user's inputs that are arrays, and not numbers or functions."""
    arrays = {name: one for name, one in given.items() if name in signature.shapes}
    return {name: np.shape(one) for name, one in arrays.items() if np.ndim(one)}


def random_arguments(
    signature: Signature,
    sizes: Mapping[str, int],
    given: Mapping[str, Any],
    rng: np.random.Generator,
) -> Arrays:
    """All arguments, in their logical shapes. `given` holds the user's inputs, by name."""
    args = {}
    for param in signature.program.params:
        name, dtype, is_buffer = param.name, param.dtype, isinstance(param, Buffer)
        shape = tuple(evaluate(extent, sizes) for extent in getattr(param, "shape", ()))
        if name in given:
            one = given[name]
            value = np.asarray(one(rng, shape, dict(sizes)) if callable(one) else one)
            if value.ndim and value.shape != shape:
                raise ValidationError(
                    f"the input for {name} has shape {value.shape},"
                    f" but at the sizes {dict(sizes)} it needs {shape}"
                )
            args[name] = np.broadcast_to(value, shape).astype(dtype.dtype, order="C")
        elif name in signature.pure_outputs and dtype.kind != "b":
            # An element that the kernel fails to write then stands out.
            poison = np.nan if dtype.is_float else dtype.limits[1] // 3 * 2
            args[name] = np.full(shape, poison, dtype.dtype)
        else:
            args[name] = _random(dtype, shape, rng, least=-9 if is_buffer else 0)
    return args


def _random(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator, least: int) -> Array:
    """Normal floats, or integers from `least` to 9."""
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape)).astype(dtype.dtype)
    low, high = max(least, dtype.limits[0]), min(9, dtype.limits[1])
    return np.asarray(rng.integers(low, high + 1, shape)).astype(dtype.dtype)


def with_specials(args: Arrays, kept: set[str], rng: np.random.Generator) -> list[Arrays]:
    """Copies of the arguments with infs and NaNs in their floats, except in those `kept`.

    An array gets two, as with more all results would be NaN. One is in a corner, where padding
    meets data.
    """
    free = {name: array for name, array in args.items() if name not in kept}
    floats = [name for name, array in free.items() if array.size > 1 and holds_floats(array)]
    if not floats:
        return []
    runs = []
    for values in ((np.inf, -np.inf), (-np.inf, np.nan)):
        changed = {name: array.copy() for name, array in args.items()}
        for name in floats:
            flat = changed[name].reshape(-1)
            corner, anywhere = rng.choice([0, flat.size - 1]), rng.integers(flat.size)
            flat[[corner, anywhere]] = values
        runs.append(changed)
    return runs


def packed(program: Program, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """The arguments as their layouts store them. The holes hold what no kernel may rely on."""
    stored = dict(args)
    for name, buffer in program.buffers.items():
        if name in args and buffer.layout:
            hole = np.nan if buffer.dtype.is_float else 1
            shape = [evaluate(extent, sizes) for extent in stored_shape(buffer)]
            stored[name] = np.full(shape, hole, buffer.dtype.dtype)
            stored[name][placement(buffer, sizes)] = args[name]
    return stored


def unpacked(program: Program, results: Arrays, sizes: Mapping[str, int]) -> Arrays:
    """The inverse of `packed`."""
    logical = dict(results)
    for name, array in results.items():
        if program.buffers[name].layout:
            logical[name] = np.asarray(array[placement(program.buffers[name], sizes)])
    return logical
