"""Lines a sum up with its leader, for `fuse_reductions`.

The leader is the reduction whose result the sum's terms use, such as a softmax's maximum. A row is
one element of the leader's result. The sum may have extra axes, such as the columns of V.
"""

from typing import TypeVar

from tir.analysis.definitions import opened, upstream
from tir.analysis.factors import Tests
from tir.analysis.facts import Facts
from tir.analysis.fills import writers
from tir.analysis.online import unfinished_in
from tir.analysis.regions import footprint, inverse, writes_once
from tir.analysis.sites import element_values, site_of, sites
from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.ir.arith import in_range, is_affine, is_invariant, simplify
from tir.ir.expr import Expr, Load, Var, all_of
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import all_names, claim, path_to, reads, substitute, touched
from tir.schedule.primitives.nests import plain_loops
from tir.schedule.primitives.stages import reads_own_target

T = TypeVar("T")


def leader_of(program: Program, block: Block, loop: For) -> tuple[Block, set[str]]:
    """The reduction over a loop that a sum follows, and the buffers that are not final in it."""
    carried, unfinished = unfinished_in(program, loop)
    sources = upstream(program, touched(reads(block)))
    candidates = [one for one in carried if one.over and one.target.buffer in sources]
    if not candidates:
        raise ScheduleError(
            f"block {block.name} uses no result of a whole reduction over loop {loop.var}; try"
            " merge"
        )
    extremes = [one for one in candidates if one.reducer in ("max", "min")]
    leader = (extremes or candidates)[0]
    if (
        not _has_affine_loops(program, leader)
        or len(writers(program, leader.target.buffer)) > 1
        or reads_own_target(leader)
        or not writes_once(program, init_name(leader.name))
    ):
        raise ScheduleError(
            f"block {leader.name} must have affine loops, and compute each element of its buffer"
            " once and alone"
        )
    return leader, unfinished


def _has_affine_loops(program: Program, block: Block) -> bool:
    path = path_to(program, block)
    has_unravel = any(not isinstance(loop, For) or is_piece(loop) for loop in path)
    return not has_unravel and site_of(program, block.name).model.exact


class Follower:
    """A sum, and how its axes correspond to its leader's.

    In the loop, the sum has new axes: the leader's, and a fresh one for each extra axis.
    """

    def __init__(self, program: Program, block: Block, loop: For) -> None:
        self.program, self.block, self.loop = program, block, loop
        self.leader, self.unfinished = leader_of(program, block, loop)
        loops = plain_loops(block, path_to(program, block))
        if loops is None or not _has_affine_loops(program, block) or reads_own_target(block):
            raise ScheduleError(
                f"each axis of block {block.name} must be one affine loop; fuse it before"
                " reshaping its loops"
            )
        self.loops = loops  # by the sum's axes

        self.shared_axes = self._shared_axes()  # the sum's axis for each of the leader's
        self.new_axes = {old: new for new, old in self.shared_axes.items()}  # by the sum's axes
        self.extra_axes = [axis for axis in loops if axis not in self.new_axes]
        self.taken = all_names(program)
        for axis in self.extra_axes:
            if loops[axis].start != 0 or not is_invariant(loops[axis].stop):
                raise ScheduleError(f"loop {loops[axis].var} must run from 0 to a fixed end")
            self.new_axes[axis] = claim(axis, self.taken)

        bounds: list[Expr] = []
        for one in loops.values():
            bounds += in_range(Var(one.var), one.start, one.stop)
        axis_of = {one.var: Var(axis) for axis, one in loops.items()}
        self.domain = substitute((*bounds, *block.where), axis_of)  # in the sum's axes
        self.facts = Facts.of(program).given(self.domain)

    def in_new_axes(self, root: T) -> T:
        return substitute(root, {old: Var(new) for old, new in self.new_axes.items()})

    def in_old_axes(self, root: T) -> T:
        return substitute(root, {new: Var(old) for old, new in self.new_axes.items()})

    def _shared_axes(self) -> dict[str, str]:
        """Axes of terms correspond by their order.

        Those of rows do by how the sum indexes the leader's result, or else by their names.
        """
        leader, block, result = self.leader, self.block, self.leader.target
        guesses = {axis: axis for axis in leader.bindings}
        guesses.update(zip(leader.over, block.over, strict=False))
        for load in find(opened(self.program, block.value), Load):
            if load.buffer == result.buffer:
                guesses.update(zip(map(str, result.indices), map(str, load.indices), strict=True))
                break
        shared = {axis: guesses[axis] for axis in leader.bindings}

        are_distinct_axes = len(set(shared.values()) & block.bindings.keys()) == len(shared)
        has_same_terms = {shared[axis] for axis in leader.over} == set(block.over)
        row_axes = [axis for axis in shared if axis not in leader.over]
        rows_are_indices = all(Var(axis) in result.indices for axis in row_axes)
        if not (are_distinct_axes and has_same_terms and rows_are_indices):
            raise ScheduleError(
                f"block {block.name} does not reduce along the rows that block {leader.name} does"
            )
        return shared

    def read_rows(self) -> Tests:
        """Tests on the sum's axes that hold for each element of its result that is ever read."""
        program, target = self.program, self.block.target
        uses = []
        for site in sites(program, target.buffer):
            uses += [access for access in site.accesses(target.buffer) if access.kind == "read"]
        if not uses or not program.is_temporary(target.buffer):
            return ()
        if not all(map(is_affine, target.indices)):
            return ()
        guards = footprint(uses, []).guards(Facts.of(program))
        tests = substitute(guards, element_values(target.indices))
        return tuple(test for test in tests if not self.facts.proves(test))

    def term_guards(self) -> Tests:
        """The guards that keep the leader's loops and the extra ones to the sum's terms."""
        program, leader = self.program, self.leader
        solved = inverse(program, leader, list(map(Var, leader.bindings)))
        instance = element_values([Var(self.shared_axes[axis]) for axis in leader.bindings])
        if solved is None or not self.facts.proves(all_of(substitute(solved[1], instance))):
            raise ScheduleError(
                f"block {self.block.name} has terms where block {leader.name} has none"
            )
        facts = Facts.of(program, path_to(program, leader)).given(leader.where)
        for axis in self.extra_axes:
            facts = facts.over(self.new_axes[axis], 0, self.loops[axis].stop)
        tests = simplify(substitute(self.in_new_axes(self.domain), leader.bindings))
        return tuple(test for test in tests if not facts.proves(test))
