"""Programs from JAX functions."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tir.errors import ProgramError, unknown
from tir.frontend.jax.graph import results
from tir.frontend.jax.values import element_type, shape_of
from tir.frontend.operators.graph import Tensor
from tir.frontend.operators.maps import argument, converted
from tir.frontend.operators.plan import Output
from tir.frontend.operators.programs import name_from, program_for
from tir.ir.expr import Scalar, Size, op
from tir.ir.magnitudes import MOST_SIZE
from tir.ir.program import Buffer, Program
from tir.ir.traversal import size_names
from tir.text.names import Names


def from_jax(
    fn: Callable[..., Any], *example_args: Any, donate_argnames: str | Iterable[str] = ()
) -> Program:
    """The program that computes `fn` on arguments of these shapes and types.

    An example is an array, a `jax.ShapeDtypeStruct`, a number, or a pytree of those. The program's
    arguments are the leaves of the examples, and then those of the result. A donated array is
    updated in place, and the result that replaces it is no argument. docs/jax.md lists the
    primitives; any other is a ProgramError.
    """
    try:
        import jax
    except ImportError as cause:
        raise ProgramError("from_jax needs JAX: pip install '.[jax]'") from cause

    unwrapped = getattr(fn, "func", fn)  # a `functools.partial` has no name of its own
    name = name_from(getattr(unwrapped, "__name__", ""), "function")
    try:
        traced = jax.make_jaxpr(fn)(*example_args)
    except Exception as cause:
        raise ProgramError(f"JAX cannot trace {name} on these examples: {cause}") from cause

    sizes = size_names([shape_of(aval.shape) for aval in traced.in_avals])
    names, debug_info = Names(sizes), traced.jaxpr.debug_info
    params, inputs = [], []
    for at, example in enumerate(jax.tree.leaves(example_args)):
        own_name = name_from(debug_info.arg_names[at] if debug_info.arg_names else "", "arg")
        params.append(_param(names.claim(own_name), example, traced.in_avals[at]))
        as_traced = element_type(traced.in_avals[at].dtype, f"argument {own_name}")
        inputs.append(converted(argument(params[-1]), as_traced))

    donated = [params[at] for at in _donated_leaves(fn, example_args, donate_argnames)]
    outputs = []
    for at, result in enumerate(results(traced, inputs)):
        buffer = _replaced(donated, result)
        if buffer is None:
            path = debug_info.result_paths[at] if debug_info.result_paths else ""
            own_name = names.claim(name_from("out" + path.removeprefix("result"), "out"))
            params.append(buffer := Buffer(own_name, result.dtype, result.shape))
        outputs.append(Output(result, buffer))
    if donated:
        raise ProgramError(f"no result has the shape and the type of the donated {donated[0].name}")

    # JAX takes a symbolic dimension to be at least 1, and to fit its default integer.
    positive = [op(">=", Size(size), 1) for size in sizes]
    most_size = min(int(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max), MOST_SIZE)
    return program_for(name, params, outputs, positive, most_size)


def _param(name: str, example: Any, aval: Any) -> Buffer | Scalar:
    """An array keeps its own type, so that the kernel takes the examples.

    If JAX narrows it, it is narrowed where it is read.
    """
    if isinstance(example, int | float | np.generic):
        return Scalar(name, element_type(aval.dtype, f"argument {name}"))
    return Buffer(name, element_type(example.dtype, f"argument {name}"), shape_of(aval.shape))


def _donated_leaves(
    fn: Callable[..., Any], examples: Sequence[Any], names: str | Iterable[str]
) -> list[int]:
    """The positions, among the leaves of all examples, of those in the arguments of these names."""
    import jax

    names = [names] if isinstance(names, str) else list(names)
    if not names:
        return []
    bound = inspect.signature(fn).bind(*examples).arguments
    positions, start = {}, 0
    for name, example in bound.items():
        positions[name] = range(start, start := start + len(jax.tree.leaves(example)))
    for name in names:
        if name not in positions:
            raise ProgramError(unknown("argument", name, positions))
    return sorted({at for name in names for at in positions[name]})


def _replaced(donated: list[Buffer | Scalar], result: Tensor) -> Buffer | None:
    """Takes from the list the first array that a result fits, as `jax.jit` matches them."""
    for param in donated:
        if isinstance(param, Buffer) and (param.shape, param.dtype) == (result.shape, result.dtype):
            donated.remove(param)
            return param
    return None
