"""Finds the groups that `Schedule.group` names, and puts copies of a result in their place.

Nothing here is trusted: the gate proves the program that comes out.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tir.analysis.groups import Group, cut_to_size, group_at, possible_cuts
from tir.analysis.promises import is_valid_alone
from tir.analysis.regrouping import assumed_finite
from tir.analysis.skipping import finite_arguments
from tir.errors import ScheduleError
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.renaming import moved, renamed, with_variables_renamed
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.ir.tree import all_names, buffers_in, global_names, places, variable_names


def groups_named(program: Program, first: str, last: str, repeats: Sequence[str]) -> list[Group]:
    """The nests from one block's to another's, and as many from each of the `repeats` on."""
    start, stop = nest_of(program, first), nest_of(program, last) + 1
    if stop <= start:
        raise ScheduleError(f"block {last} comes before block {first}")
    starts = [start, *(nest_of(program, name) for name in repeats)]
    spans = [range(one, one + stop - start) for one in starts]
    for name, (earlier, later) in zip(repeats, itertools.pairwise(spans), strict=True):
        if later.start < earlier.stop or later.stop > len(program.body):
            raise ScheduleError(
                f"the repeats must be in order, and each needs {stop - start} nests of its own,"
                f" which block {name} does not start"
            )
    cuts = set(possible_cuts(program))
    for name, span in zip([first, *repeats], spans, strict=True):
        if span.start not in cuts or span.stop not in cuts:
            raise ScheduleError(
                f"the nests from block {name} on share a temporary with others that has a layout,"
                " a scope or padding; make the group larger"
            )
    groups = _equal_groups(program, spans)
    if not is_valid_alone(groups[0].program):
        raise ScheduleError(
            "a loop in it needs a private copy of a temporary that other nests use too"
        )
    return groups


def nest_of(program: Program, block: str) -> int:
    """The position of the outermost statement that holds a block."""
    return next(
        at
        for at in places(program, block)
        if any(one.name == block for one in find(program.body[at], Block))
    )


def _equal_groups(program: Program, spans: list[range]) -> list[Group]:
    """Their arguments are whole buffers, unless only the parts in use are equal."""
    for crop in (None, cut_to_size):
        groups = [group_at(program, spans[0], crop)]
        for span in spans[1:]:
            groups.append(group_at(program, span, crop))
            if groups[-1].form.key != groups[0].form.key:
                break
        else:
            return groups
    first, odd = groups[0].form.blocks[0], groups[-1].form.blocks[0]
    raise ScheduleError(
        f"the nests from block {odd} on differ from those from block {first} on in more than names"
        " and constant offsets"
    )


@dataclass(frozen=True)
class Names:
    """What the buffers and the blocks of the result are called in one copy."""

    data: Mapping[str, str]
    blocks: Mapping[str, str]


def with_copies(groups: Sequence[Group], result: Program) -> tuple[Program, list[Names]]:
    """The whole program, with a copy of `result` in the place of each group."""
    program = groups[0].whole
    namer = _Namer(all_names(program) | variable_names(result.body))
    clashing = sorted(variable_names(result.body) & global_names(program))
    body = with_variables_renamed(result.body, {name: namer.claim(name) for name in clashing})
    used = {name for stmt in body for name in buffers_in(stmt)}
    temporaries = [buffer for buffer in result.temporaries if buffer.name in used]
    blocks = [block.name for block in find(body, Block)]

    replaced = {name for group in groups for name in group.form.temporaries}
    declared = [buffer for buffer in program.temporaries if buffer.name not in replaced]
    statements: list[Stmt] = []
    copies, done = [], 0
    for group in groups:
        names = namer.names_in(group, groups[0], temporaries, blocks)
        statements += program.body[done : group.span.start]
        statements += moved(renamed(body, names.data, names.blocks), group.corners, 1)
        declared += [replace(buffer, name=names.data[buffer.name]) for buffer in temporaries]
        copies.append(names)
        done = group.span.stop
    statements += program.body[done:]

    finite = _finite_after(program, assumed_finite(groups, result))
    after = replace(program, temporaries=tuple(declared), body=tuple(statements), finite=finite)
    return after, copies


def _finite_after(program: Program, assumed: tuple[str, ...]) -> tuple[str, ...]:
    if not assumed:
        return program.finite
    for name in assumed:
        buffer = program.buffers[name]
        if not np.isfinite(np.frombuffer(buffer.data, buffer.dtype.dtype)).all():
            raise ScheduleError(f"the constant {name} is not finite")
    return tuple(sorted({*program.finite, *finite_arguments(program, assumed)}))


class _Namer:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.suffixes: dict[str, int] = {}  # the last that each name was given

    def claim(self, name: str) -> str:
        """As `tree.claim`, but it need not try the suffixes of all earlier copies."""
        found = name
        while found in self.taken:
            self.suffixes[name] = self.suffixes.get(name, 0) + 1
            found = f"{name}_{self.suffixes[name]}"
        self.taken.add(found)
        return found

    def names_in(
        self, group: Group, first: Group, temporaries: Iterable[Buffer], blocks: Iterable[str]
    ) -> Names:
        """What the first group had keeps this group's name for it, and the rest is named after it.

        `X0_pad` in the first group is `X7_pad` in the one that has `X7` for `X0`.
        """
        data_names = dict(zip(first.names, group.names, strict=True))
        block_names = dict(zip(first.form.blocks, group.form.blocks, strict=True))
        old_names = block_names | data_names
        new_names: dict[str, str] = {}  # a new block and its buffer share one

        def new_name(name: str) -> str:
            if name not in new_names:
                stem = name
                while stem and stem not in old_names:
                    stem = stem.rpartition("_")[0]
                new_names[name] = self.claim(old_names.get(stem, "") + name[len(stem) :])
            return new_names[name]

        for buffer in temporaries:
            data_names[buffer.name] = data_names.get(buffer.name) or new_name(buffer.name)
        for block in blocks:
            block_names[block] = block_names.get(block) or new_name(block)
        return Names(data_names, block_names)
