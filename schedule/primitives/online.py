"""Reductions that depend on one another, in one pass."""

from dataclasses import replace

from tir.analysis.definitions import upstream
from tir.analysis.fills import writers
from tir.analysis.online import OnlineSum
from tir.errors import ScheduleError
from tir.ir.expr import Load
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import path_to, places, reads, swap, touched, written
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.nests import without_buffer
from tir.schedule.primitives.online_blocks import Fusion, leader_of
from tir.schedule.proposals import FusedOnline, Recomputed


@primitive(Recomputed, FusedOnline)
def fuse_reductions(
    program: Program, block: Block, loop: For, *, base_two: bool = False
) -> Proposing[None]:
    """Moves a sum whose terms use another reduction's result into a loop of that reduction, so that
    both take one pass.

    Its exponentials are taken relative to the running maximum, and the running sum is repaired once
    in each iteration of `loop`. Factors that the whole row shares, such as a divisor, are applied
    at the end. This changes rounding by more than reordering does. The block keeps its name, and
    adds to `<buffer>_run`; `<block>_finish` stores the result. With `base_two`, the exponentials in
    the loop are `exp2((x - maximum) * log2(e))`, for which a GPU has an instruction.

        Top = max(A[k] for k)                   for ko: Top_old = Top; Top = max(Top, A[ko, :])
        Sum = sum(exp(A[k] - Top) for k)   =>           Sum_run = Sum_run * exp(Top_old - Top) + sum(exp(A[ko, :] - Top))
    """
    if block.reducer != "sum" or not block.over or not block.target.dtype.is_float:
        raise ScheduleError(
            f"block {block.name} must be a whole sum of floats, as a factor can repair nothing else"
        )
    if any(one is loop for one in path_to(program, block)):
        raise ScheduleError(f"block {block.name} is in loop {loop.var} already")
    inputs = upstream(program, touched(reads(block))) - leader_of(program, block, loop)[1]
    program = yield Recomputed(_with_inputs_first(program, inputs, loop))
    fusion = Fusion(program, block, loop, base_two)
    after = fusion.finished()
    axes = {axis: str(new) for axis, new in fusion.mine.items()}
    yield FusedOnline(
        after,
        OnlineSum(
            block.name, fusion.leader.name, loop.id, fusion.finish, axes, fusion.factors.opened
        ),
    )
    yield Recomputed(_without_unread(after, fusion.factors.opened))


def _with_inputs_first(program: Program, needed: set[str], loop: For) -> Program:
    """Nests that compute what the loop is to read go before it."""
    at = places(program, loop.id)[0]
    early = [stmt for stmt in program.body[at + 1 :] if written(stmt) <= needed]
    rest = [stmt for stmt in program.body[at:] if not any(stmt is one for one in early)]
    return replace(program, body=(*program.body[:at], *early, *rest))


def _without_unread(program: Program, names: set[str]) -> Program:
    for name in sorted(names):
        layout = program.buffers[name].layout
        if sum(load.buffer == name for load in find(program.body, Load)) == 1 and not (
            layout and layout.xla
        ):
            return _without_unread(
                without_buffer(swap(program, writers(program, name)[0], ()), name), names - {name}
            )
    return program
