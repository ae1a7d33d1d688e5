"""The data that a kernel is tested on, and its way into and out of the arguments' layouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tir.codegen.harness.compare import holds_floats
from tir.errors import ValidationError
from tir.ir.dtypes import DType
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.running.arguments import Array, Signature, evaluate
from tir.running.interpreter import placement

Arrays = dict[str, Array]


def _random(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator, least: int) -> Array:
    values = (
        rng.standard_normal(shape)
        if dtype.is_float
        else rng.integers(max(least, dtype.limits[0]), min(9, dtype.limits[1]) + 1, shape)
    )
    return np.asarray(values).astype(dtype.dtype)


def random_arguments(
    signature: Signature,
    sizes: Mapping[str, int],
    given: Mapping[str, Any],
    rng: np.random.Generator,
) -> Arrays:
    args = {}
    for param in signature.program.params:
        dtype, shape = (
            param.dtype,
            tuple(evaluate(extent, sizes) for extent in getattr(param, "shape", ())),
        )
        if param.name in given:
            value = np.asarray(
                one(rng, shape, dict(sizes)) if callable(one := given[param.name]) else one
            )
            if value.ndim and value.shape != shape:
                raise ValidationError(
                    f"the input for {param.name} has shape {value.shape}, but at the sizes"
                    f" {dict(sizes)} it needs {shape}"
                )
            args[param.name] = np.broadcast_to(value, shape).astype(dtype.dtype, order="C")
        elif param.name in signature.pure_outputs and dtype.kind != "b":
            args[param.name] = np.full(
                shape, np.nan if dtype.is_float else dtype.limits[1] // 3 * 2, dtype.dtype
            )
        else:
            args[param.name] = _random(
                dtype, shape, rng, least=-9 if isinstance(param, Buffer) else 0
            )
    return args


def with_specials(args: Arrays, kept: set[str], rng: np.random.Generator) -> list[Arrays]:
    """Runs with a few infs, and a few NaNs: few, or all results would be NaN. The corners are where
    padding meets data.
    """
    floats = [
        name
        for name, array in args.items()
        if name not in kept and array.size > 1 and holds_floats(array)
    ]
    runs = []
    for values in ((np.inf, -np.inf), (-np.inf, np.nan)) if floats else ():
        runs.append(changed := {name: array.copy() for name, array in args.items()})
        for name in floats:
            flat = changed[name].reshape(-1)
            flat[[rng.choice([0, flat.size - 1]), rng.integers(flat.size)]] = values
    return runs


def packed(program: Program, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
    stored = dict(args)
    for name, buffer in program.buffers.items():
        if name in args and buffer.layout:
            hole = np.nan if buffer.dtype.is_float else 1
            stored[name] = np.full(
                [evaluate(extent, sizes) for extent in stored_shape(buffer)],
                hole,
                buffer.dtype.dtype,
            )
            stored[name][placement(buffer, sizes)] = args[name]
    return stored


def unpacked(program: Program, results: Arrays, sizes: Mapping[str, int]) -> Arrays:
    buffers = program.buffers
    return {
        name: np.asarray(array[placement(buffers[name], sizes)]) if buffers[name].layout else array
        for name, array in results.items()
    }
