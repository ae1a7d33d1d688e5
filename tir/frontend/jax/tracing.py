"""Programs from JAX functions."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.frontend.jax.graph import Node, converted, element_type, results
from tir.frontend.jax.nests import write_outputs
from tir.frontend.jax.stages import Output
from tir.ir.program import Program
from tir.text.draft import Draft
from tir.text.language import identifier
from tir.text.names import Names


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

    unwrapped = getattr(fn, "func", fn)  # a `functools.partial` has no name of its own
    name = _name(getattr(unwrapped, "__name__", ""), "function")
    try:
        traced = jax.make_jaxpr(fn)(*example_args)
    except Exception as cause:
        raise ProgramError(f"JAX cannot trace {name} on these examples: {cause}") from cause

    draft, names = Draft(name), Names()
    debug_info = traced.jaxpr.debug_info
    examples = jax.tree.leaves(example_args)
    inputs = []
    for position, (example, aval) in enumerate(zip(examples, traced.in_avals, strict=True)):
        path = debug_info.arg_names[position] if debug_info.arg_names else ""
        inputs.append(_add_input(draft, names.claim(_name(path, "arg")), example, aval))
    outputs = []
    for position, node in enumerate(results(traced, inputs)):
        path = debug_info.result_paths[position] if debug_info.result_paths else ""
        own_name = names.claim(_name("out" + path.removeprefix("result"), "out"))
        outputs.append(Output(node, draft.arg(own_name, node.dtype[node.shape])))
    write_outputs(draft, outputs, names)
    return draft.finish()


def _add_input(draft: Draft, name: str, example: Any, aval: Any) -> Node:
    """Adds an argument, and gives its value as JAX sees it, which `aval` describes."""
    if not all(isinstance(extent, int) for extent in aval.shape):
        raise ProgramError(
            f"argument {name} has the symbolic shape {aval.shape}, but from_jax needs numbers"
        )
    # An array keeps its own type, so that the kernel takes the examples. If JAX narrows it, it is
    # narrowed where it is read.
    is_number = isinstance(example, int | float | np.generic)
    dtype = element_type(aval.dtype if is_number else example.dtype, f"argument {name}")
    param = draft.arg(name, dtype) if is_number else draft.arg(name, dtype[aval.shape])
    return converted(Node("argument", aval.shape, dtype.dtype, (), {"param": param}), aval.dtype)


def _name(path: str, fallback: str) -> str:
    """`params['w']` becomes `params_w`."""
    try:
        return identifier("_".join(re.findall(r"\w+", path)))
    except ProgramError:
        return fallback
