"""The primitive that takes dependent reductions in one pass, as the online softmax does."""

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
from tir.schedule.primitives.nests import is_among, without_buffer
from tir.schedule.primitives.online_axes import Follower, leader_of
from tir.schedule.primitives.online_blocks import Fusion
from tir.schedule.proposals import FusedOnline, Recomputed


@primitive(Recomputed, FusedOnline)
def fuse_reductions(
    program: Program, block: Block, loop: For, *, base_two: bool = False
) -> Proposing[None]:
    """Moves a sum whose terms use another reduction's result into a loop of that reduction.

    Both then take one pass. The block must be a whole sum of floats whose axes are still plain
    loops. Its exponentials are taken relative to the running maximum, and the running sum is
    repaired once in each iteration of `loop`. Factors that the whole row shares, such as a divisor,
    are applied at the end. This changes rounding by more than reordering does.

    The block keeps its name, and adds to `<buffer>_run`; `<block>_finish` stores the result. With
    `base_two`, the exponentials in the loop are `exp2((x - maximum) * log2(e))`, for which a GPU
    has an instruction.

        Top = max(A[k] for k)                    for ko:
        Sum = sum(exp(A[k] - Top) for k)   =>        Top_old = Top
                                                     Top = max(Top, A[ko, :])
                                                     Sum_run *= exp(Top_old - Top)
                                                     Sum_run += sum(exp(A[ko, :] - Top))
    """
    if block.reducer != "sum" or not block.over or not block.target.dtype.is_float:
        raise ScheduleError(
            f"block {block.name} must be a whole sum of floats, as a factor can repair nothing else"
        )
    if is_among(loop, path_to(program, block)):
        raise ScheduleError(f"block {block.name} is in loop {loop.var} already")
    _, unfinished = leader_of(program, block, loop)
    inputs = upstream(program, touched(reads(block))) - unfinished
    program = yield Recomputed(_with_inputs_first(program, inputs, loop))

    follower = Follower(program, block, loop)
    fusion = Fusion(follower, base_two)
    fused, opened = fusion.fused_program(), fusion.factors.opened
    hint = OnlineSum(
        block.name, follower.leader.name, loop.id, fusion.finish_name, follower.new_axes, opened
    )
    yield FusedOnline(fused, hint)
    yield Recomputed(_without_unread(fused, opened))


def _with_inputs_first(program: Program, inputs: set[str], loop: For) -> Program:
    """The later nests that compute nothing but these inputs go before the loop's nest."""
    at = places(program, loop.id)[0]
    moved = [stmt for stmt in program.body[at + 1 :] if written(stmt) <= inputs]
    rest = [stmt for stmt in program.body[at:] if not is_among(stmt, moved)]
    return replace(program, body=(*program.body[:at], *moved, *rest))


def _without_unread(program: Program, names: set[str]) -> Program:
    """Drops those of these temporaries that nothing reads any more, with their blocks."""
    for name in sorted(names):
        layout = program.buffers[name].layout
        if layout and layout.xla:  # that is a constraint, so the buffer must still be stored
            continue
        accesses = [load for load in find(program.body, Load) if load.buffer == name]
        if len(accesses) == 1:  # just its store
            program = without_buffer(swap(program, writers(program, name)[0], ()), name)
            return _without_unread(program, names - {name})
    return program
