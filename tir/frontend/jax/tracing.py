"""Programs from JAX functions."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.frontend.jax.graph import Node, converted, element_type, results
from tir.frontend.jax.stages import write_stages
from tir.ir.program import Buffer, Program
from tir.ir.tree import claim
from tir.text.draft import Draft
from tir.text.language import identifier


def from_jax(fn: Callable[..., Any], *example_args: Any) -> Program:
    """The program that computes `fn` on arguments of these shapes and types.

    An example is an array, a `jax.ShapeDtypeStruct`, a number, or a pytree of those. The program's
    arguments are the leaves of the examples, and then those of the result. docs/jax.md lists the
    primitives; any other is a ProgramError.
    """
    try:
        import jax
    except ImportError as cause:
        raise ProgramError("from_jax needs JAX: pip install '.[jax]'") from cause

    name = _name(getattr(getattr(fn, "func", fn), "__name__", ""), "function")
    try:
        traced = jax.make_jaxpr(fn)(*example_args)
    except Exception as cause:
        raise ProgramError(f"JAX cannot trace {name} on these examples: {cause}") from cause
    draft, taken, inputs = Draft(name), set[str](), []
    examples, names = jax.tree.leaves(example_args), traced.jaxpr.debug_info.arg_names
    for position, (example, aval) in enumerate(zip(examples, traced.in_avals, strict=True)):
        own = claim(_name(names[position] if names else "", "arg"), taken)
        if not all(isinstance(extent, int) for extent in aval.shape):
            raise ProgramError(
                f"argument {own} has the symbolic shape {aval.shape}, but from_jax needs numbers"
            )
        # An array keeps its type, so that the kernel takes the examples, and is narrowed where it
        # is read if JAX narrows it.
        is_number = isinstance(example, int | float | np.generic)
        dtype = element_type(aval.dtype if is_number else example.dtype, f"argument {own}")
        param = draft.arg(own, dtype if is_number else dtype[aval.shape])
        inputs.append(
            converted(Node("argument", aval.shape, dtype.dtype, (), {"param": param}), aval.dtype)
        )
    outputs, paths = [], traced.jaxpr.debug_info.result_paths
    for position, node in enumerate(results(traced, inputs)):
        own = claim(
            _name("out" + (paths[position] if paths else "").removeprefix("result"), "out"), taken
        )
        buffer = draft.arg(own, node.dtype[node.shape])
        assert isinstance(buffer, Buffer)
        outputs.append((node, buffer))
    write_stages(draft, outputs, taken)
    return draft.finish()


def _name(path: str, fallback: str) -> str:
    """`params['w']` becomes `params_w`."""
    try:
        return identifier("_".join(re.findall(r"\w+", path)))
    except ProgramError:
        return fallback
