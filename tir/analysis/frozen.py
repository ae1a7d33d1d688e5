"""What a program computes from frozen arguments alone, and so could compute once."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tir.analysis.facts import Facts
from tir.analysis.fills import writers
from tir.analysis.groups import Group
from tir.errors import Error, unknown
from tir.ir.arith import is_affine
from tir.ir.expr import Scalar
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite, size_names, variables
from tir.ir.tree import buffers_in, touched, written


class Split(NamedTuple):
    """Both programs have the results among their arguments."""

    once: Program  # takes the frozen arguments that it reads, and then the results
    rest: Program  # takes the results, and then the arguments, less frozen ones that it never reads
    results: list[Buffer]


def frozen_arguments(program: Program, names: Iterable[str], error: type[Error]) -> frozenset[str]:
    """Checks names that a user gave."""
    given = [names] if isinstance(names, str) else list(names)
    arrays = [param.name for param in program.params if isinstance(param, Buffer)]
    changed = written(program.body)
    for name in given:
        if name not in arrays:
            raise error(unknown("array argument", name, arrays))
        if name in changed:
            raise error(f"{name} cannot be frozen, as the program writes it")
    return frozenset(given)


def frozen_in_all(groups: Sequence[Group], frozen: Collection[str]) -> frozenset[str]:
    """The arguments of the first of some equal groups that are frozen in each of them."""
    names = zip(*([one.name for one in group.arguments] for group in groups), strict=True)
    return frozenset(same[0] for same in names if all(name in frozen for name in same))


def depends_only_on(program: Program, buffer: str, frozen: Collection[str]) -> bool:
    """Whether a buffer of fixed shape is frozen, or is computed from frozen buffers alone."""
    if buffer not in program.buffers or size_names(program.buffers[buffer]):
        return False
    if buffer in frozen or not program.is_temporary(buffer):
        return buffer in frozen
    blocks = writers(program, buffer)
    if not frozen or size_names(blocks) or _has_scalars(blocks):
        return False
    return touched(blocks) - {buffer} <= set(frozen)


def split_frozen(program: Program, frozen: Collection[str]) -> Split:
    """Moves out the outermost statements that need only frozen arguments and constants.

    Such a statement has no symbolic size, and writes only temporaries that no other kind writes.
    """
    given = {*frozen, *(constant.name for constant in program.constants)}
    fixed = {buffer.name for buffer in program.temporaries if _can_be_kept(buffer)}
    unguarded = [_at_any_size(program, stmt) for stmt in program.body]
    while True:
        known = given | fixed
        is_early = [
            set(buffers_in(stmt)) <= known and not size_names(stmt) and not _has_scalars(stmt)
            for stmt in unguarded
        ]
        late = tuple(stmt for stmt, early in zip(program.body, is_early, strict=True) if not early)
        unsettled = fixed & (written(late) | _read_before_written(program, is_early))
        if not unsettled:
            break
        fixed -= unsettled

    early_body = tuple(stmt for stmt, early in zip(unguarded, is_early, strict=True) if early)
    used_early, used_late = (_buffers_of(body) for body in (early_body, late))
    results = [
        replace(buffer, scope="global", real=())
        for buffer in program.temporaries
        if buffer.name in fixed & used_late
    ]
    kept = {buffer.name for buffer in results}

    def part(params: Sequence[Buffer | Scalar], used: set[str]) -> Program:
        temporaries = tuple(one for one in program.temporaries if one.name in used - kept)
        constants = tuple(one for one in program.constants if one.name in used)
        return replace(program, params=tuple(params), temporaries=temporaries, constants=constants)

    sources = [param for param in program.params if param.name in used_early]
    once = replace(
        part([*sources, *results], used_early), body=early_body, assumptions=(), finite=()
    )
    unread = {name for name in frozen if not size_names(program.buffers[name])} - used_late
    params = [*results, *(param for param in program.params if param.name not in unread)]
    finite = tuple(name for name in program.finite if name not in unread)
    return Split(once, replace(part(params, used_late), body=late, finite=finite), results)


def _at_any_size(program: Program, stmt: Stmt) -> Stmt:
    """A copy is made only `if M > 0`, as else nothing reads it. Making it anyway is harmless."""

    def rule(block: Block) -> Block | None:
        kept = tuple(test for test in block.where if variables(test) or touched(test))
        on_sizes = [test for test in block.where if test not in kept]
        if not on_sizes or len(writers(program, block.target.buffer)) > 1:
            return None
        may_hold = all(map(is_affine, on_sizes)) and Facts.of(program).allow(on_sizes)
        return replace(block, where=kept) if may_hold else None

    return rewrite(stmt, rule, Block) if size_names(program.params) else stmt


def _has_scalars(root: object) -> bool:
    return next(find(root, Scalar), None) is not None


def _can_be_kept(buffer: Buffer) -> bool:
    is_plain = not buffer.align and not buffer.swizzle and buffer.scope != "shared"
    return is_plain and not size_names(buffer)


def _buffers_of(body: Iterable[Stmt]) -> set[str]:
    return {name for stmt in body for name in buffers_in(stmt)}


def _read_before_written(program: Program, is_early: Sequence[bool]) -> set[str]:
    """The buffers that an early statement writes after a late one has used them."""
    used: set[str] = set()
    found: set[str] = set()
    for stmt, early in zip(program.body, is_early, strict=True):
        if early:
            found |= written(stmt) & used
        else:
            used.update(buffers_in(stmt))
    return found
