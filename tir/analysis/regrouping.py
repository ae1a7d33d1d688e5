"""The proof that equal groups of nests may all be replaced by what steps made of the first.

The steps were proved on the first group's own program, so for any values of its arguments. What is
left to show is that each replacement has the form of that result, and that the rest of the program
cannot tell the difference.
"""

import functools
from collections.abc import Iterable, Sequence

from tir.analysis.dataflow import new_instance
from tir.analysis.facts import context
from tir.analysis.formula import Relation, all_hold, isl, relation
from tir.analysis.groups import Group, lifetimes
from tir.analysis.initial_values import initial_elements, newly_unwritten_read
from tir.analysis.limits import if_affordable
from tir.analysis.matching import matches
from tir.analysis.promises import broken_promise
from tir.analysis.sites import box, element_vars, sites
from tir.analysis.skipping import finite_arguments
from tir.analysis.statements import same_statement
from tir.ir.forms import form_of
from tir.ir.program import Program
from tir.ir.tree import written


def regrouping_fault(after: Program, groups: Sequence[Group], result: Program) -> str | None:
    """`groups` are in the order written, and `result` is what became of the first one's program."""
    first, before = groups[0], groups[0].whole
    if any(group.whole is not before or group.form.key != first.form.key for group in groups):
        return "the groups are not equal."
    if result.params != first.arguments:
        return "the buffers that a group shares with the rest must keep their layouts and padding."
    if not finite_arguments(before, assumed_finite(groups, result)) <= set(after.finite):
        return "the program would not say which arguments are assumed to be finite."
    spans = _spans_after(groups, len(result.body))
    return (
        _changed_elsewhere(after, groups, spans)
        or _wrong_copy(after, groups, spans, result)
        or _new_dependence(after, groups, result)
    )


def assumed_finite(groups: Sequence[Group], result: Program) -> tuple[str, ...]:
    """The arguments of all groups that stand where the result assumes finite values."""
    positions = [at for at, param in enumerate(result.params) if param.name in result.finite]
    return tuple(group.arguments[at].name for group in groups for at in positions)


def _spans_after(groups: Sequence[Group], length: int) -> list[range]:
    spans, growth = [], 0
    for group in groups:
        start = group.span.start + growth
        spans.append(range(start, start + length))
        growth += length - len(group.span)
    return spans


def _outside(program: Program, spans: Sequence[range]) -> list[int]:
    """The identities of the outermost statements that are in none of the spans."""
    inside = {at for span in spans for at in span}
    return [id(stmt) for at, stmt in enumerate(program.body) if at not in inside]


def _changed_elsewhere(after: Program, groups: Sequence[Group], spans: list[range]) -> str | None:
    before = groups[0].whole
    if _outside(before, [group.span for group in groups]) != _outside(after, spans):
        return "a nest outside the groups would change."
    if (before.params, before.constants) != (after.params, after.constants):
        return "the arguments and the constants must stay as they are."
    own = {name for group in groups for name in group.form.temporaries}
    for buffer in before.temporaries:
        if buffer.name not in own and after.buffers.get(buffer.name) is not buffer:
            return f"{buffer.name} is not the groups' own, so it must stay as it is."
    return None


def _wrong_copy(
    after: Program, groups: Sequence[Group], spans: list[range], result: Program
) -> str | None:
    # A corner of zeros moves nothing, but spells the indices as the copies' corners do.
    zeros = {
        name: tuple(None if start is None else 0 for start in corner)
        for name, corner in groups[0].corners.items()
    }
    wanted = form_of(result.body, result.params, result.buffers, zeros)
    lives = lifetimes(after)
    for group, span in zip(groups, spans, strict=True):
        body = after.body[span.start : span.stop]
        form = form_of(body, group.arguments, after.buffers, group.corners)
        if form.key != wanted.key:
            return f"the nests from block {group.form.blocks[0]} on would not be a true copy."
        for name in form.temporaries:
            lives_inside = lives[name][0] in span and lives[name][-1] in span
            if not lives_inside or not after.is_temporary(name):
                return f"{name} would be used outside its group."
        if group.corners:
            matches(after, body)  # an intrinsic may rely on where a buffer ends
    return None


def _new_dependence(after: Program, groups: Sequence[Group], result: Program) -> str | None:
    """A step may read more of an argument, as a cache does of a tile's border.

    If that is a temporary of the whole program, those elements may be unwritten, or private to a
    parallel loop elsewhere.
    """
    first, before = groups[0], groups[0].whole
    affected = []
    for at, argument in enumerate(first.arguments):
        names = [group.arguments[at].name for group in groups]
        temporaries = list(filter(before.is_temporary, names))
        if temporaries and _reads_more(first.program, result, argument.name):
            affected += temporaries
    for name in affected:
        if fault := newly_unwritten_read(before, after, name):
            return fault
    return broken_promise(after, before) if affected else None


def _reads_more(before: Program, after: Program, argument: str) -> bool:
    """It may say so wrongly, where the answer is too hard to find."""
    if _has_no_new_reader(before, after, argument):
        return False
    old, shape = initial_elements(before, argument), before.buffers[argument].shape

    def are_old(sets: Iterable[Relation]) -> bool:
        return all(functools.reduce(isl.Set.subtract, old, one).is_empty() for one in sets)

    names = element_vars(len(shape))
    whole = relation(all_hold([*context(before), *box(names, shape)]), [], names).range()
    if if_affordable(lambda: are_old([whole])):  # the usual case, whatever the steps have done
        return False
    return not if_affordable(lambda: are_old(initial_elements(after, argument)))


def _has_no_new_reader(before: Program, after: Program, argument: str) -> bool:
    """Whether only old instances of old statements read it, however hard their indices are."""
    if argument in written(before.body):
        return False
    old = {site.name: site.model for site in sites(before, argument)}
    return all(
        site.name in old
        and site.model.exact
        and same_statement(old[site.name].block, site.model.block)
        and not new_instance(old[site.name], site.model)
        for site in sites(after, argument)
        if site.accesses(argument)
    )
