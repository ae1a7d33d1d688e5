"""How much arithmetic a program does, apart from what its schedule adds."""

from typing import Any

from tir.analysis.formula import (
    NEVER,
    SET,
    Formula,
    all_hold,
    coalesced,
    equal,
    holds,
    only,
    relation,
)
from tir.analysis.regions import union
from tir.analysis.sites import Access, Model, Site, element_vars, sites
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Load, Op, Scalar, is_const, negate
from tir.ir.inits import init_name
from tir.ir.operators import ARITHMETIC, BITWISE, MATH, ROUNDING
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import substitute

COUNTED = {*ARITHMETIC, *BITWISE, *MATH, *ROUNDING}


def operations(program: Program) -> int | None:
    """The count for a program whose sizes are fixed, or None if a loop's length depends on data.

    An instance of a block counts once however often it runs, and not at all if it computes on
    padding or for nothing.
    """
    placed = [site for site in sites(program) if site.name != init_name(site.block_name)]
    models = [site.model for site in placed]
    for model in models:
        if not model.exact or list(find((model.ranges, model.block.where), Scalar)):
            return None
    idle, needed = _on_padding(placed), _needed(program, models)
    blocks = [model.block for model in models]
    reductions = {(block.target.buffer, block.reducer) for block in blocks if block.reducer}

    def only_combines(block: Block) -> bool:
        """Adding up the partial results of a reduction only finishes it."""
        if not isinstance(block.value, Load) or not program.is_temporary(block.value.buffer):
            return False
        return (block.value.buffer, block.reducer) in reductions

    total = 0
    for model in models:
        block = model.block
        each = sum(node.name in COUNTED for node in _on_data(block.value)) + bool(block.reducer)
        if each and not only_combines(block):
            executions = needed[model].subtract(idle[model])
            bound = all_hold(equal(model.axis_vars, block.bindings.values()), executions)
            instances = relation(only(bound, model.axis_vars), [], model.axis_vars).range()
            total += each * _count_points(instances)
    return total


def _elements(access: Access, executions: Formula) -> Formula:
    return only(access.attempts.intersect(executions), element_vars(len(access.indices)))


def _on_padding(placed: list[Site]) -> dict[Model, Formula]:
    """The executions that read padding.

    Padding is a constant that a test on indices puts in place of data, and all that is made of it.
    """
    padding: dict[str, Formula] = {}  # the elements of each buffer that hold it by now
    idle: dict[Model, Formula] = {}
    copies: dict[str, Site] = {}  # by buffer: its last writer, if that only copies
    for site in placed:
        model = site.model
        *reads, write = model.accesses
        parts = [holds(test) for test in _fill_tests(model)]
        for read in reads:
            if read.buffer in padding and read.exact:
                parts.append(only(read.attempts.intersect(padding[read.buffer]), model.vars))
            if (copy := copies.get(read.buffer)) and read.exact:
                # A tile may hold padding in some iterations of the loops around both.
                kept = [*model.vars[: site.shared_loops(copy)], *element_vars(len(read.indices))]
                filled = only(copy.model.accesses[-1].attempts.intersect(idle[copy.model]), kept)
                parts.append(only(read.attempts.intersect(filled), model.vars))
        idle[model] = union(parts)
        copies.pop(write.buffer, None)
        if write.exact and isinstance(model.block.value, Load) and not model.block.reducer:
            copies[write.buffer] = site
        if write.exact:
            filled = padding.get(write.buffer, NEVER).union(_elements(write, idle[model]))
            overwritten = _elements(write, model.domain.subtract(idle[model]))
            padding[write.buffer] = coalesced(filled.subtract(overwritten))
    return idle


def _needed(program: Program, models: list[Model]) -> dict[Model, Formula]:
    """The executions whose results may reach an argument."""
    needed = {model: model.accesses[-1].executions for model in models}
    reads: dict[str, list[Access]] = {}
    for model in models:
        for read in model.accesses[:-1]:
            reads.setdefault(read.buffer, []).append(read)
    for model in reversed(models):
        write = model.accesses[-1]
        if program.is_temporary(write.buffer):
            readers = reads.get(write.buffer, [])
            used = union(_elements(read, needed[read.model]) for read in readers)
            needed[model] = coalesced(only(write.attempts.intersect(used), model.vars))
    return needed


def _fill_tests(model: Model) -> list[Expr]:
    """The conditions under which a block takes a constant for data."""
    choices = [node.args for node in _on_data(model.block.value) if node.name == "select"]
    tests = [
        test if is_const(then) else negate(test)
        for test, then, other in choices
        if is_const(then) != is_const(other)
    ]
    return [test for test in substitute(tuple(tests), model.block.bindings) if is_affine(test)]


@recursive
def _on_data(expr: Expr) -> list[Op]:
    """The distinct operators that see data. Those in an index do not count."""
    if not isinstance(expr, Op) or (expr.dtype.weak and not list(find(expr, Load))):
        return []
    return list(dict.fromkeys([expr, *(node for arg in expr.args for node in _on_data(arg))]))


def _count_points(points: Any) -> int:
    """isl counts by visiting rows, so each dimension that is independent is counted alone."""
    points, count = coalesced(points.project_out_all_params().compute_divs()), 1
    if points.is_empty():
        return 0
    for at in reversed(range(points.dim(SET))):
        later = points.dim(SET) - at - 1
        rest = points.project_out(SET, at, 1)
        alone = points.project_out(SET, at + 1, later).project_out(SET, 0, at)
        spread = alone.insert_dims(SET, 0, at).add_dims(SET, later)
        if rest.insert_dims(SET, at, 1).intersect(spread).is_subset(points):
            points, count = rest, count * alone.count_val().to_python()
    return count * (int(points.count_val().to_python()) if points.dim(SET) else 1)
