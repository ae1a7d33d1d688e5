"""Primitives that say how a loop runs.

The gate proves what each promises, after this step and after every later one.
"""

from dataclasses import replace

from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError, unknown
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, BOUND, MOST_STAGES, For, LoopKind
from tir.ir.tree import loop_with_id, swap, touched
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.primitives.loops import with_remainders
from tir.schedule.proposals import Annotated, Reordered
from tir.targets.registry import intrinsic_named


def _marked(program: Program, loop: For, kind: LoopKind) -> Proposing[None]:
    if loop.kind not in ("serial", kind):
        current = f"bound to {loop.kind}" if loop.axis else loop.kind
        raise ScheduleError(f"loop {loop.var} is already {current}; split it, and mark each part")
    if is_piece(loop) and kind not in ("parallel", *BLOCK_AXES):
        # Later passes must see how the indices change from one lane or thread to the next.
        program = yield from with_remainders(program)
        loop = loop_with_id(program, loop.id)
    yield Annotated(swap(program, loop, replace(loop, kind=kind)))


@primitive(Annotated, Reordered)
def parallel(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations on threads. Refused if one writes an element that another touches.

    A temporary that carries no value into, out of or between the iterations is private to each, and
    is no race.

        for i in range(N): ...    =>    for i in tir.parallel(N): ...
    """
    yield from _marked(program, loop, "parallel")


@primitive(Annotated, Reordered)
def vectorize(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations in the lanes of vectors.

    The extent may be anything; a tail is masked. The conditions are those of `parallel`, but a
    reduction's loop is allowed: its lanes are combined as a tree.

        for i in range(N): ...    =>    for i in tir.vectorized(N): ...
    """
    yield from _marked(program, loop, "vectorized")


@primitive(Annotated, Reordered)
def unroll(program: Program, loop: For) -> Proposing[None]:
    """Repeats a loop's body in the generated code.

    The extent must be a constant.

        for i in range(4): ...    =>    for i in tir.unrolled(4): ...
    """
    yield from _marked(program, loop, "unrolled")


@primitive(Annotated, Reordered)
def bind(program: Program, loop: For, thread_axis: str) -> Proposing[None]:
    """Runs a loop's iterations on a GPU's blocks or threads.

    The axis is one of "blockIdx.x" to "threadIdx.z", "warp" or "warpgroup". The conditions are
    those of `parallel`, but a reduction's loop may go to a threadIdx, whose threads combine
    their terms as a tree.

        for i in range(N):          for i in range(N):
            ...               =>        tir.bind("blockIdx.x")
                                        ...
    """
    if thread_axis not in BOUND:
        raise ScheduleError(unknown("axis", thread_axis, BOUND))
    yield from _marked(program, loop, thread_axis)


@primitive(Annotated)
def pipeline(program: Program, loop: For, stages: int) -> Proposing[None]:
    """Runs the copies to shared memory that start a loop `stages - 1` iterations ahead.

    They go into a ring of `stages` slots. They must fill temporaries that are private to an
    iteration, from buffers that the loop does not write.

        for k in range(K):          for k in range(K):
            ...               =>        tir.pipeline(stages=3)
                                        ...
    """
    stages = whole_number(stages, "stages")
    if stages > MOST_STAGES:
        raise ScheduleError(f"a pipeline has {MOST_STAGES} stages at most")
    yield Annotated(swap(program, loop, replace(loop, stages=stages)))


@primitive(Annotated)
def tensorize(program: Program, loop: For, intrinsic: str) -> Proposing[None]:
    """Replaces a loop's nest by an instruction.

    The nest must compute what the intrinsic's description does, in any order. The loops stay in the
    program, and later steps must keep the match. `build` checks the operands' scopes, strides and
    alignment; see docs/intrinsics.md.

        for i in range(4):          for i in range(4):
            T[i] = A[i]       =>        tir.tensorize("cp_async_f32")
                                        T[i] = A[i]
    """
    yield Annotated(swap(program, loop, replace(loop, intrinsic=intrinsic_named(intrinsic).name)))


@primitive(Annotated)
def prefetch(program: Program, loop: For, buffer: Buffer, ahead: int = 1) -> Proposing[None]:
    """Has each iteration ask the CPU for what the one `ahead` later touches of a buffer.

    The loop must use the buffer.

        for i in range(N):          for i in range(N):
            ...               =>        tir.prefetch(A, ahead=1)
                                        ...
    """
    if buffer.name not in touched(loop.body):
        raise ScheduleError(f"nothing in loop {loop.var} touches {buffer.name}")
    if is_piece(loop):
        raise ScheduleError(
            f"loop {loop.var} is part of a fusion of symbolic extents, so what one iteration"
            " touches is not known"
        )
    prefetches = (*loop.prefetches, (buffer.name, whole_number(ahead, "ahead", 0)))
    yield Annotated(swap(program, loop, replace(loop, prefetches=prefetches)))
