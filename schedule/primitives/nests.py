"""Builds and takes apart the loop nests that several families of primitives need."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from tir.analysis.facts import Facts
from tir.analysis.regions import Region
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import is_affine, simplify
from tir.ir.expr import Expr, Var, op
from tir.ir.inits import reduction_vars
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import (
    Path,
    axis_loops,
    bound_by,
    claim,
    global_names,
    inner_names,
    loop_with_id,
    nest,
    path_to,
    paths,
    rewrite_holding,
    substitute,
    swap,
    touched,
)

T = TypeVar("T")


def is_among(stmt: Stmt, stmts: Sequence[Stmt]) -> bool:
    """Like `in`, by identity: two loops may be equal and yet stand in different places."""
    return any(one is stmt for one in stmts)


def position_of(stmt: Stmt, stmts: Sequence[Stmt]) -> int:
    """Like `index`, by identity."""
    return next(at for at, one in enumerate(stmts) if one is stmt)


def siblings_of(program: Program, stmt: Stmt) -> Body:
    """The body that a statement stands in."""
    path = path_to(program, stmt)
    return path[-1].body if path else program.body


def blocks_in(program: Program, loop: For) -> Iterator[tuple[Block, Path]]:
    """The blocks in a loop, each with all the loops around it."""
    for stmt, path in paths((loop,), path_to(program, loop)):
        if isinstance(stmt, Block):
            yield stmt, path


def plain_loops(block: Block, path: Path) -> dict[str, For] | None:
    """The loop of each axis, if a block's axes and the loops around it are one to one."""
    loops = axis_loops(block, path)
    distinct = {loop.id for loop in loops.values()}
    return loops if len(path) == len(distinct) == len(block.axes) else None


def names_around(program: Program, stmt: Stmt) -> set[str]:
    """What a new loop in the place of a statement may not be called."""
    return global_names(program) | set(bound_by(path_to(program, stmt))) | inner_names(stmt)


def read_by_bounds(body: Body) -> set[str]:
    """The buffers that the bounds of any loop read."""
    return touched([(loop.start, loop.stop) for loop in find(body, For)])


def has_affine_bounds(loop: For) -> bool:
    return is_affine(loop.start) and is_affine(loop.stop)


def clamped(extent: Expr) -> Expr:
    """An extent, with 0 for a constant that is negative, as that of an empty range may be."""
    return max(extent, 0) if isinstance(extent, int) else extent


def extreme_of(operator: str, bounds: Iterable[Expr]) -> Expr:
    """The "minimum" or the "maximum" of one or more indices."""
    return functools.reduce(functools.partial(op, operator), bounds)


def require_around(program: Program, loop: For, block: Block) -> None:
    if not is_among(loop, path_to(program, block)):
        raise ScheduleError(f"loop {loop.var} is not around block {block.name}")


def require_reshapable(loop: For) -> None:
    if loop.axis:
        raise ScheduleError(f"loop {loop.var} is bound to {loop.axis}; reshape it first")
    if loop.intrinsic:
        raise ScheduleError(f"loop {loop.var} is tensorized as {loop.intrinsic}; reshape it first")


def guarded(root: T, *tests: Expr) -> T:
    """Puts conditions on the loops' variables on every block."""
    return rewrite(root, lambda block: replace(block, where=(*block.where, *tests)), Block)


def with_range(loop: For, start: Expr, stop: Expr) -> For:
    """A loop over a wider range, with guards that keep its body to the old one."""
    tests = []
    if start != loop.start:
        tests.append(op(">=", Var(loop.var), loop.start))
    if stop != loop.stop:
        tests.append(op("<", Var(loop.var), loop.stop))
    return replace(loop, start=start, stop=stop, body=guarded(loop.body, *tests))


def grid(names: Sequence[str], extents: Sequence[Expr], block: Block) -> Body:
    """A block in new loops from 0, outermost first."""
    loops = [For(name, 0, extent, ()) for name, extent in zip(names, extents, strict=True)]
    return nest(loops, (block,))


def rebound(body: Body, values: dict[str, Expr]) -> Body:
    """Substitutes for loop variables.

    No range is used to simplify: a reduction loop must not vanish from the axes it feeds.
    """

    def tidy(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Block):
            where = tuple(map(_tidy_guard, stmt.where))
            return replace(stmt, axes=simplify(stmt.axes), where=where)
        if isinstance(stmt, For):
            return replace(stmt, start=simplify(stmt.start), stop=simplify(stmt.stop))
        return None

    return rewrite(substitute(body, values), tidy, Stmt)


def _tidy_guard(test: Expr) -> Expr:
    """A guard's variables decide whether it holds back an init, so none may be dropped."""
    tidy = simplify(test)
    return tidy if variables(tidy) == variables(test) else test


def distribute(
    program: Program, loop: For, groups: Sequence[Collection[str]], keeper: int
) -> Program:
    """Gives each group of blocks its own copy of a loop.

    Handles go on to refer to the loops of group number `keeper`.
    """
    outermost = _first_piece(program, loop) if is_piece(loop) else loop
    parts: Body = ()
    for at, group in enumerate(groups):
        parts += _only_blocks(outermost, group, keep_ids=at == keeper)
    return swap(program, outermost, parts)


def _first_piece(program: Program, piece: For) -> For | Unravel:
    """The outermost of the pieces that this one belongs with. They must be copied together."""
    for outer in path_to(program, piece):
        if is_piece(outer) and piece.var in next(find(outer, Unravel)).pieces:
            return outer
    return piece


def _only_blocks(stmt: Stmt, names: Collection[str], keep_ids: bool) -> Body:
    """A statement with only these blocks left in it, and no empty loop."""

    def rule(node: Stmt) -> Stmt | Body:
        if isinstance(node, For | Unravel) and node.body:
            return node if keep_ids else replace(node, id=new_id())
        return node if isinstance(node, Block) and node.name in names else ()

    return rewrite((stmt,), rule, Stmt)


def isolated(program: Program, block: Block, loop: For | Unravel) -> Program:
    """The other blocks leave one of a block's loops, for copies before and after it."""
    assert isinstance(loop, For)
    names = [one.name for one in find(loop, Block)]
    if len(names) == 1:
        return program
    at = names.index(block.name)
    return distribute(program, loop, [names[:at], [block.name], names[at + 1 :]], keeper=1)


def hoisted(program: Program, block: str, loop_id: int) -> Program:
    """A block leaves a loop, for a copy of it that comes just before."""
    loop = loop_with_id(program, loop_id)
    others = [one.name for one in find(loop, Block) if one.name != block]
    return distribute(program, loop, [[block], others], keeper=1)


def with_temporaries(program: Program, *buffers: Buffer) -> Program:
    return replace(program, temporaries=(*program.temporaries, *buffers))


def without_buffer(program: Program, name: str) -> Program:
    """Drops a temporary that no block uses any more, and its prefetches."""

    def rule(loop: For) -> For | None:
        kept = tuple((buffer, ahead) for buffer, ahead in loop.prefetches if buffer != name)
        return replace(loop, prefetches=kept) if kept != loop.prefetches else None

    program = rewrite_holding(program, name, rule, For)
    temporaries = tuple(buffer for buffer in program.temporaries if buffer.name != name)
    return replace(program, temporaries=temporaries)


def facts_around(program: Program, *loops: For) -> Facts:
    """What holds wherever these sibling loops run.

    An init runs in copies of them outside its reduction loops, even if those are empty. So the
    ranges of such reduction loops are no facts.
    """
    bypassed: set[str] = set()
    for loop in loops:
        for block, path in blocks_in(program, loop):
            reducing = reduction_vars(block, path)
            if loop.var not in reducing:
                bypassed |= reducing
    around = path_to(program, loops[0])
    return Facts.of(program, tuple(one for one in around if bypassed.isdisjoint(bound_by((one,)))))


def require_affine_bounds(path: Path) -> None:
    for loop in path:
        if isinstance(loop, For) and not has_affine_bounds(loop):
            raise ScheduleError(
                f"the bounds of loop {loop.var} depend on data or are not affine, so no region can"
                " be derived inside it"
            )


class Cover:
    """New loops, inside those of `path`, that run through a region.

    `add` each of the region's variables, outermost first, and then `restrict` to the region.
    """

    def __init__(self, program: Program, path: Path, keep_unit_loops: bool = False) -> None:
        require_affine_bounds(path)
        self.facts = Facts.of(program, tuple(loop for loop in path if not is_piece(loop)))
        self.keep_unit_loops = keep_unit_loops
        self.taken = global_names(program) | set(bound_by(path))
        self.loops: list[For] = []
        self.values: dict[str, Expr] = {}  # of the region's variables, in terms of the loops
        self.guards: list[Expr] = []

    def add(self, var: str, name: str, window: tuple[Expr, Expr], keep: bool = False) -> None:
        """A loop called `name` takes `var` through a window: a start and an extent.

        A loop of one iteration is left out, unless it is to be kept.
        """
        start, extent = window
        self.facts = self.facts.over(var, start, start + extent)
        if extent == 1 and not keep and not self.keep_unit_loops:
            self.values[var] = start
            return
        loop = For(claim(name, self.taken), 0, extent, ())
        self.loops.append(loop)
        self.values[var] = simplify(start + Var(loop.var))

    def restrict(self, region: Region) -> None:
        """Adds the guards that keep the loops inside the region."""
        tests = region.guards(self.facts)
        self.facts = self.facts.given(tests)
        self.guards += simplify(substitute(tests, self.values))
