"""The proof for skipped iterations: each that no longer runs is one that `neutrality` shows to
change nothing.
"""

from dataclasses import replace

from tir.analysis.definitions import upstream
from tir.analysis.facts import Facts
from tir.analysis.formula import all_hold, equal, only
from tir.analysis.neutral import Neutrality, neutrality
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.regions import Region
from tir.analysis.sites import site_of
from tir.analysis.statements import same_value
from tir.analysis.unravel import visible_vars
from tir.ir.dtypes import boolean, index
from tir.ir.expr import Expr, Load, Var, all_of, cast, negate, op
from tir.ir.nodes import per_node
from tir.ir.program import Program
from tir.ir.stmt import THREAD_AXES, Block, For
from tir.ir.traversal import find, rewrite
from tir.ir.tree import holding, path_to, substitute, swap, touched


def finite_arguments(program: Program, buffers: tuple[str, ...]) -> set[str]:
    """The arguments that must hold no inf and no NaN for these buffers to hold none."""
    sources = upstream(program, set(buffers))
    return {
        param.name for param in program.params if param.name in sources and param.dtype.is_float
    }


def neutral_iterations(program: Program, loop_id: int, finite: tuple[str, ...]) -> Neutrality:
    """The threads of a GPU's block share copies and barriers, so they skip an iteration together or
    not at all.
    """
    if (loop_id, finite) not in (known := _found(program)):
        loop = _loop(program, loop_id)
        path = (*path_to(program, loop), loop)
        threads = [one.var for one in path if isinstance(one, For) and one.axis in THREAD_AXES]
        known[loop_id, finite] = neutrality(program, loop, visible_vars(path), threads, finite)
    return known[loop_id, finite]


@per_node
def _found(program: Program) -> dict[tuple[int, tuple[str, ...]], Neutrality]:
    return {}


def _loop(program: Program, loop_id: int) -> For:
    return next(loop for loop in find(holding(program, loop_id), For) if loop.id == loop_id)


def skipping_fault(
    before: Program, after: Program, loop_id: int, finite: tuple[str, ...]
) -> str | None:
    """None if just the neutral iterations are left out: by guards, or where data decides, by a loop
    of 0 or 1 iterations.
    """
    if not finite_arguments(before, finite) <= set(after.finite):
        return "the program would not say which arguments are assumed to be finite."
    found, loop = neutral_iterations(before, loop_id, finite), _loop(before, loop_id)
    if not found.checks:
        live = rewrite(loop, lambda block: replace(block, where=(*block.where, *found.live)), Block)
        return reordering_fault(swap(before, loop, live), after, {})

    match [one for one in find(after.body, For) if one.id == loop_id]:
        case [For(body=[Block() as first, *tests, For() as once]) as tested] if len(tests) == len(
            found.checks
        ):
            pass
        case _:
            return f"loop {loop.var} would not start with a test for each thing that may change."
    flag = first.target
    runs_if_set = (once.start, once.stop) == (0, op("minimum", cast(flag, index), 1))
    if (
        flag.buffer in before.buffers
        or flag.dtype is not boolean
        or flag.buffer in touched(once.body)
        or not runs_if_set
    ):
        return f"the body of loop {loop.var} would not run just when {flag} is set."
    facts = Facts.of(after, (*path_to(after, tested), tested))
    is_set = same_value(
        facts, substitute(first.value, first.bindings), cast(all_of(found.live), boolean)
    )
    if first.where or first.when or first.reducer or not is_set:
        return f"{flag} would not start as `{all_of(found.live)}`."
    for nest, (test, region) in zip(tests, found.checks, strict=True):
        if not _is_checked(after, next(find(nest, Block)), flag, test, region):
            return f"`{str(test).replace('#', '')}` would not be tested wherever it must hold."
    return reordering_fault(before, swap(after, tested, replace(tested, body=once.body)), {})


def _is_checked(program: Program, block: Block, flag: Load, test: Expr, region: Region) -> bool:
    """Whether a block sets the flag if a test fails at any point of a region.

    Its last axes are the region's variables.
    """
    axes = block.axes[len(region.outer) :]
    if len(axes) != len(region.names) or (block.target, block.reducer, block.over, block.when) != (
        flag,
        "any",
        (),
        (),
    ):
        return False
    failure = negate(
        substitute(
            test, {name: Var(axis.name) for name, axis in zip(region.names, axes, strict=True)}
        )
    )
    model = site_of(program, block.name).model
    covered = only(
        all_hold(equal(region.names, [axis.value for axis in axes]), model.domain),
        [*region.outer, *region.names],
    )
    return model.exact and block.value == failure and bool(region.formula.is_subset(covered))
