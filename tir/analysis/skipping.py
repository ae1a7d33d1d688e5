"""The proof for skipped iterations.

Each iteration that no longer runs is one that `neutrality` shows to change nothing.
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
from tir.ir.tree import loop_with_id, path_to, substitute, swap, touched


def finite_arguments(program: Program, buffers: tuple[str, ...]) -> set[str]:
    """The arguments that must hold no inf and no NaN for these buffers to hold none."""
    sources = upstream(program, set(buffers))
    floats = {param.name for param in program.params if param.dtype.is_float}
    return floats & sources


def unrecorded_finite_fault(before: Program, after: Program, finite: tuple[str, ...]) -> str | None:
    """A step that takes buffers to be finite must record that, so that `validate` honours it."""
    if finite_arguments(before, finite) <= set(after.finite):
        return None
    return "the program would not say which arguments are assumed to be finite."


def neutral_iterations(
    program: Program, loop_id: int, finite: tuple[str, ...], by_data: bool
) -> Neutrality:
    """The `neutrality` of a loop. The primitive and its proof both ask, so the answer is kept."""
    answers, key = _answers(program), (loop_id, finite, by_data)
    if key not in answers:
        loop = loop_with_id(program, loop_id)
        path = (*path_to(program, loop), loop)
        # The threads of a GPU's block share copies and barriers, so they must skip together.
        threads = [one.var for one in path if isinstance(one, For) and one.axis in THREAD_AXES]
        answers[key] = neutrality(program, loop, visible_vars(path), threads, finite, by_data)
    return answers[key]


@per_node
def _answers(program: Program) -> dict[tuple[int, tuple[str, ...], bool], Neutrality]:
    return {}


def skipping_fault(
    before: Program, after: Program, loop_id: int, finite: tuple[str, ...], by_data: bool
) -> str | None:
    """None if just the neutral iterations of a loop are left out."""
    if fault := unrecorded_finite_fault(before, after, finite):
        return fault
    neutral = neutral_iterations(before, loop_id, finite, by_data)
    loop = loop_with_id(before, loop_id)
    if neutral.checks:
        return _run_time_fault(before, after, loop, neutral)

    def guarded(block: Block) -> Block:
        return replace(block, where=(*block.where, *neutral.live))

    expected = swap(before, loop, rewrite(loop, guarded, Block))
    return reordering_fault(expected, after, {})


def _run_time_fault(before: Program, after: Program, loop: For, neutral: Neutrality) -> str | None:
    """Where data decides what is skipped, the loop's new body must have this form:

    flag = <the iteration is live>
    flag |= <a check fails anywhere in its region>    # a nest for each check
    for once in range(min(flag, 1)): <the old body>
    """
    untested = f"loop {loop.var} would not start with a test for each thing that may change."
    match [one for one in find(after.body, For) if one.id == loop.id]:
        case [For(body=[Block() as first, *check_nests, For() as once]) as new_loop]:
            if len(check_nests) != len(neutral.checks):
                return untested
        case _:
            return untested

    flag = first.target
    is_own_flag = flag.buffer not in before.buffers and flag.buffer not in touched(once.body)
    runs_if_set = (once.start, once.stop) == (0, op("minimum", cast(flag, index), 1))
    if not is_own_flag or flag.dtype is not boolean or not runs_if_set:
        return f"the body of loop {loop.var} would not run just when {flag} is set."

    facts = Facts.of(after, (*path_to(after, new_loop), new_loop))
    is_live = all_of(neutral.live)
    start = substitute(first.value, first.bindings)
    starts_right = same_value(facts, start, cast(is_live, boolean))
    if first.where or first.when or first.reducer or not starts_right:
        return f"{flag} would not start as `{is_live}`."

    for nest, (test, region) in zip(check_nests, neutral.checks, strict=True):
        if not _is_checked(after, next(find(nest, Block)), flag, test, region):
            return f"`{str(test).replace('#', '')}` would not be tested wherever it must hold."
    unskipped = swap(after, new_loop, replace(new_loop, body=once.body))
    return reordering_fault(before, unskipped, {})


def _is_checked(program: Program, block: Block, flag: Load, test: Expr, region: Region) -> bool:
    """Whether a block sets the flag if a test fails at any point of a region.

    The block's last axes must be the region's variables.
    """
    axes = block.axes[len(region.outer) :]
    only_sets_flag = block.target == flag and block.reducer == "any" and not block.over
    if len(axes) != len(region.names) or not only_sets_flag or block.when:
        return False
    in_axes = {name: Var(axis.name) for name, axis in zip(region.names, axes, strict=True)}
    failure = negate(substitute(test, in_axes))
    model = site_of(program, block.name).model
    points = all_hold(equal(region.names, [axis.value for axis in axes]), model.domain)
    covered = only(points, [*region.outer, *region.names])
    return model.exact and block.value == failure and bool(region.formula.is_subset(covered))
