"""Writes the stages of a JAX graph into a draft, as one loop nest each."""

from collections.abc import Iterable, Sequence

from tir.frontend.jax.graph import Shape
from tir.frontend.jax.indexing import generic, ranges_of
from tir.frontend.jax.stages import Output, Plan, Stage
from tir.frontend.operators.nests import Extents, write_reduction, write_store
from tir.frontend.operators.sums import Sum, write_long_sum
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Var
from tir.ir.limits import MOST_BLOCKS
from tir.ir.tree import substitute, touched
from tir.text.draft import Draft


def write_outputs(draft: Draft, outputs: Sequence[Output], arguments: Iterable[str]) -> None:
    """Adds the statements that compute these outputs to a draft that has these arguments."""
    plan = Plan(outputs, arguments, recomputes=False)
    if len(plan.stages) > MOST_BLOCKS:
        plan = Plan(outputs, arguments, recomputes=True)

    # Constant folding can leave a stage with no reader.
    needed = {output.buffer.name for output in outputs}
    for stage in reversed(plan.stages):
        if stage.target.buffer in needed:
            needed |= touched(stage.value)

    for name, array in plan.constants.items():
        if name in needed:
            draft.constant(name, array)
    for name, of in plan.temporaries.items():
        if name in needed:
            draft.alloc(name, of)
    for stage in plan.stages:
        if stage.target.buffer in needed:
            _write_stage(draft, stage)


def _write_stage(draft: Draft, stage: Stage) -> None:
    outer, outer_vars = _loops(stage.shape, "i")
    reduced, reduced_vars = _loops(stage.over, "k")
    value = simplify(stage.value, {**ranges_of(stage.shape), **ranges_of(stage.over, "k")})
    target, value = substitute((stage.target, value), outer_vars | reduced_vars)
    whole = Sum(target, value, outer, reduced)
    if stage.reducer is None:
        write_store(draft, target, value, outer)
    elif whole.is_long(stage.most_plain_terms):
        write_long_sum(draft, whole)
    else:
        write_reduction(draft, target, stage.reducer, value, outer, reduced)


def _loops(shape: Shape, stem: str) -> tuple[Extents, dict[str, Expr]]:
    """The loops over a shape, and for each generic index, the variable of its loop."""
    extents: dict[str, Expr] = {}
    loop_vars: dict[str, Expr] = {}
    for axis, generic_index in enumerate(generic(shape, stem)):
        if isinstance(generic_index, Var):  # a dimension of extent 1 has no loop
            name = f"{stem}{axis}" if len(shape) > 1 else stem
            extents[name] = shape[axis]
            loop_vars[generic_index.name] = Var(name)
    return extents, loop_vars
