"""Builds and takes apart the loop nests that several families of primitives need."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from tir.analysis.facts import Facts
from tir.analysis.regions import Region
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Var
from tir.ir.inits import reduction_vars
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import (
    Path,
    bound_by,
    claim,
    global_names,
    holding,
    inner_names,
    path_to,
    paths,
    rewrite_holding,
    substitute,
    swap,
)

T = TypeVar("T")


def loop_with_id(program: Program, wanted: For) -> For:
    return next(loop for loop in find(holding(program, wanted.id), For) if loop.id == wanted.id)


def names_around(program: Program, stmt: Stmt) -> set[str]:
    """What a new loop in the place of a statement may not be called."""
    return global_names(program) | set(bound_by(path_to(program, stmt))) | inner_names(stmt)


def require_reshapable(loop: For) -> None:
    if loop.axis or loop.intrinsic:
        raise ScheduleError(
            f"loop {loop.var} is {'bound to' if loop.axis else 'tensorized as'}"
            f" {loop.axis or loop.intrinsic}; reshape it first"
        )


def guarded(root: T, *tests: Expr) -> T:
    """Puts conditions on the loops' variables on every block."""
    return rewrite(root, lambda block: replace(block, where=(*block.where, *tests)), Block)


def rebound(body: Body, values: dict[str, Expr]) -> Body:
    """Substitutes for loop variables.

    No range is used to simplify: a reduction loop must not vanish from the axes it feeds.
    """

    def tidy(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block):
            return replace(
                stmt, axes=simplify(stmt.axes), where=tuple(_tidy_test(test) for test in stmt.where)
            )
        return (
            replace(stmt, start=simplify(stmt.start), stop=simplify(stmt.stop))
            if isinstance(stmt, For)
            else None
        )

    return rewrite(substitute(body, values), tidy, Stmt)


def _tidy_test(test: Expr) -> Expr:
    """Which variables a guard mentions decides whether it holds back an init, so tidying may not
    drop any.
    """
    return tidy if variables(tidy := simplify(test)) == variables(test) else test


def only_blocks(stmt: Stmt, names: Collection[str], keep_ids: bool) -> Body:
    """A statement with only these blocks left in it."""

    def rule(node: Stmt) -> Stmt | Body:
        if isinstance(node, For | Unravel):
            return (node if keep_ids else replace(node, id=new_id())) if node.body else ()
        return node if isinstance(node, Block) and node.name in names else ()

    return rewrite((stmt,), rule, Stmt)


def distribute(
    program: Program, loop: For, groups: Sequence[Collection[str]], keeper: int
) -> Program:
    """Gives each group of blocks its own copy of a loop.

    Handles go on to refer to the loops of group number `keeper`.
    """
    outermost = next(
        (
            one
            for one in path_to(program, loop)
            if is_piece(one) and is_piece(loop) and loop.var in _pieces_with(one)
        ),
        loop,
    )
    parts = tuple(
        stmt
        for at, group in enumerate(groups)
        for stmt in only_blocks(outermost, group, keep_ids=at == keeper)
    )
    return swap(program, outermost, parts)


def isolated(program: Program, block: Block, loop: For | Unravel) -> Program:
    """The other blocks leave one of a block's loops."""
    names = [one.name for one in find(loop, Block)]
    at = names.index(block.name)
    assert isinstance(loop, For)
    return (
        distribute(program, loop, [names[:at], [block.name], names[at + 1 :]], keeper=1)
        if len(names) > 1
        else program
    )


def without_buffer(program: Program, name: str) -> Program:
    """Drops a temporary that no block uses any more."""

    def rule(loop: For) -> For | None:
        kept = tuple(one for one in loop.prefetches if one[0] != name)
        return replace(loop, prefetches=kept) if kept != loop.prefetches else None

    program = rewrite_holding(program, name, rule, For)
    return replace(
        program, temporaries=tuple(buffer for buffer in program.temporaries if buffer.name != name)
    )


def _pieces_with(piece: For | Unravel) -> tuple[str, ...]:
    return next(find(piece, Unravel)).pieces


def facts_around(program: Program, *loops: For) -> Facts:
    """What holds wherever these sibling loops run.

    An init copies them outside its reduction loops, which may be empty.
    """
    path, left = path_to(program, loops[0]), set()
    for loop in loops:
        for block, own in paths((loop,), path):
            if isinstance(block, Block) and loop.var not in (
                reducing := reduction_vars(block, own)
            ):
                left |= reducing
    return Facts.of(program, tuple(one for one in path if not left & set(bound_by((one,)))))


def facts_at(program: Program, path: Path) -> Facts:
    """What holds inside these loops, where a new nest is to stand."""
    for loop in path:
        if isinstance(loop, For) and not (is_affine(loop.start) and is_affine(loop.stop)):
            raise ScheduleError(
                f"the bounds of loop {loop.var} depend on data or are not affine, so no region can"
                " be derived inside it"
            )
    return Facts.of(program, tuple(loop for loop in path if not is_piece(loop)))


class Cover:
    """Loops that run through a region, one variable after another."""

    def __init__(self, program: Program, path: Path, keep_unit_loops: bool = False) -> None:
        self.facts, self.keep_unit_loops = facts_at(program, path), keep_unit_loops
        self.taken = global_names(program) | set(bound_by(path))
        self.loops: list[For] = []
        self.values: dict[str, Expr] = {}  # of the region's variables, in terms of the loops
        self.guards: list[Expr] = []

    def add(self, var: str, name: str, window: tuple[Expr, Expr], keep: bool = False) -> None:
        start, extent = window
        self.values[var] = start
        self.facts = self.facts.over(var, start, start + extent)
        if extent != 1 or keep or self.keep_unit_loops:
            self.loops.append(For(claim(name, self.taken), 0, extent, ()))
            self.values[var] = simplify(start + Var(self.loops[-1].var))

    def restrict(self, region: Region) -> None:
        """Adds the guards that keep the loops inside the region."""
        tests = region.guards(self.facts)
        self.facts = self.facts.given(tests)
        self.guards += simplify(substitute(tests, self.values))
