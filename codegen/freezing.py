"""Turns frozen arguments, and what is computed from them alone, into constants."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tir.analysis.frozen import frozen_arguments, split_frozen
from tir.codegen.passes.storage import laid_out
from tir.errors import BuildError, CallError
from tir.ir.expr import Load
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For
from tir.ir.traversal import find, rewrite
from tir.ir.tree import touched
from tir.running.arguments import Signature
from tir.running.arrays import Array


def with_frozen(
    program: Program, frozen: Mapping[str, Any], build: Callable[[Program], Callable[..., Any]]
) -> Program:
    """The sizes that the frozen arrays' shapes give become fixed."""
    if not isinstance(frozen, Mapping):
        raise BuildError('frozen has an array for each name, as in frozen={"W": weights}')
    names = frozen_arguments(program, frozen, BuildError)
    arrays, sizes = _checked(program, frozen)
    once, rest, results = split_frozen(program.specialize(**sizes), names)
    if results:
        for buffer in results:
            shape = tuple(map(int, stored_shape(buffer)))
            arrays[buffer.name] = np.zeros(shape, buffer.dtype.dtype)
        build(once)(*(arrays[param.name] for param in once.params))

    kept = {one.name: one for one in rest.params if isinstance(one, Buffer) and one.name in arrays}
    used = touched(rest.body)
    # An intrinsic's operands keep their layouts, as its pattern speaks of their own indices.
    tensorized = touched([loop for loop in find(rest.body, For) if loop.intrinsic])
    constants = [
        replace(one, data=arrays[name].tobytes())
        if name in tensorized
        else Buffer(name, one.dtype, arrays[name].shape, data=arrays[name].tobytes())
        for name, one in kept.items()
        if name in used
    ]

    def as_stored(load: Load) -> Load | None:
        """The loads of the others spell their layouts out."""
        if load.buffer not in kept or load.buffer in tensorized:
            return None
        return replace(load, indices=laid_out(kept[load.buffer], load.indices))

    return replace(
        rest,
        params=tuple(param for param in rest.params if param.name not in kept),
        constants=(*rest.constants, *constants),
        body=rewrite(rest.body, as_stored, Load),
        finite=tuple(name for name in rest.finite if name not in names),
    )


def _checked(
    program: Program, frozen: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, int]]:
    """The arrays, as a call would take them, and the sizes that they give."""
    params = tuple(param for param in program.params if param.name in frozen)
    alone = Program(program.name, params, (), (), ())
    try:
        arrays, sizes = Signature(alone).bind([frozen[param.name] for param in params], {})
    except CallError as error:
        raise BuildError(f"frozen: {error}") from None
    pairs = zip(params, arrays, strict=True)
    return {param.name: np.asarray(array, param.dtype.dtype) for param, array in pairs}, sizes
