"""Undoes the merging of axes.

PyTorch multiplies `[batch, row, k]` by a matrix as `[batch * row, k]`. A loop over the merged axis
indexes its operand by `i // rows` and `i % rows`, which hides a contraction from the rules, and
with symbolic sizes from the proofs too. So such a loop is split in two, and so is the axis of each
buffer that it runs along.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tir.frontend.operators.extents import divided, normal, quotient
from tir.frontend.operators.indices import Shape, at_indices, extents_of, generic, replaced
from tir.frontend.operators.stages import Stage, users_by_buffer
from tir.ir.arith import is_affine, linear
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op, Var
from tir.ir.traversal import find, variables


def with_split_axes(
    stages: Sequence[Stage], shapes: Mapping[str, Shape], also_fixed: bool
) -> tuple[list[Stage], dict[str, Shape]]:
    """The stages, and the new shapes of the buffers in `shapes`. No other buffer changes.

    Axes of fixed extent are split only with `also_fixed`.
    """
    result, new_shapes, users = list(stages), dict(shapes), users_by_buffer(stages)
    pending = list(reversed(range(len(stages))))
    while pending:
        at = pending.pop()
        stage = result[at] = _with_split_loops(result[at], also_fixed)
        for name, axis, inner in _merged_axes(stage, new_shapes, also_fixed):
            outer = quotient(new_shapes[name][axis], inner)
            if outer is not None and outer != 1:
                new_shapes[name] = replaced(new_shapes[name], axis, outer, inner)
                for user in users[name]:
                    result[user] = _with_split_buffer(result[user], name, axis, inner)
                pending += sorted(users[name], reverse=True)
                break
    return result, new_shapes


def _with_split_loops(stage: Stage, also_fixed: bool) -> Stage:
    extents = extents_of(stage.shape, stage.over)
    for node in find((stage.target, stage.value, stage.guard), Op):
        if node.name not in ("//", "%") or node.dtype is not index:
            continue
        var, inner = node.args
        if not isinstance(var, Var) or var.name not in extents or variables(inner):
            continue
        outer = quotient(extents[var.name], inner)
        is_wanted = not isinstance(inner, int) or (also_fixed and _is_worth_splitting(stage, var))
        if outer is not None and outer != 1 and inner != 1 and is_wanted:
            return _with_split_loops(_split(stage, var, outer, normal(inner)), also_fixed)
    return stage


def _is_worth_splitting(stage: Stage, var: Var) -> bool:
    """Only a product's batch is, and an axis along which another stage or its source runs."""
    if not stage.is_product:
        lasts = [load.indices[-1] for load in stage.reads if len(load.indices) > 1]
        wraps = any(isinstance(x, Op) and x.name == "%" and x.args[0] == var for x in lasts)
        return wraps or var == [0, *filter(variables, generic(stage.shape))][-1]
    return all(var.name in variables(load) for load in (stage.target, *stage.reads))


def _split(stage: Stage, var: Var, outer: Expr, inner: Expr) -> Stage:
    stem, number = var.name.split(".")
    axis = int(number)
    new = replaced(stage.shape if stem == "i" else stage.over, axis, outer, inner)
    at = generic(new, stem)
    old_indices = [*at[:axis], at[axis] * inner + at[axis + 1], *at[axis + 2 :]]
    target, value, guard = at_indices((stage.target, stage.value, stage.guard), old_indices, stem)
    stage = replace(stage, shape=new) if stem == "i" else replace(stage, over=new)
    return replace(stage, target=target, value=value, guard=guard).tidied()


def _merged_axes(
    stage: Stage, shapes: Mapping[str, Shape], also_fixed: bool
) -> Iterator[tuple[str, int, Expr]]:
    """Buffers that are indexed as `a * inner + b`: the name, the axis, and the inner extent."""
    extents = extents_of(stage.shape, stage.over)
    for load in (stage.target, *stage.reads):
        if load.buffer not in shapes:
            continue
        for axis, position in enumerate(load.indices):
            is_filled_here = also_fixed and load is stage.target and stage.is_product
            if len(variables(position)) < 2 or (is_affine(position) and not is_filled_here):
                continue
            for atom, step in linear(position).terms.items():
                if isinstance(atom, Var) and step == 1 and atom.name in extents:
                    if divided(position, extents[atom.name], extents):
                        yield load.buffer, axis, extents[atom.name]


def _with_split_buffer(stage: Stage, name: str, axis: int, inner: Expr) -> Stage:
    def rule(load: Load) -> Load | None:
        if load.buffer != name:
            return None
        position = load.indices[axis]
        parts = position // inner, position % inner
        return replace(load, indices=replaced(load.indices, axis, *parts))

    return stage.with_loads(rule).tidied()
