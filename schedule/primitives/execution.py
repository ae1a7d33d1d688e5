"""Primitives that say how a loop runs.

The gate proves what each promises, after this step and after every later one.
"""

from dataclasses import replace

from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError, unknown
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, BOUND, MOST_STAGES, For, LoopKind
from tir.ir.tree import swap, touched
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.counts import whole_number
from tir.schedule.primitives.loops import with_remainders
from tir.schedule.primitives.nests import loop_with_id
from tir.schedule.proposals import Annotated, Reordered
from tir.targets.registry import intrinsic_named


def _marked(program: Program, loop: For, kind: LoopKind) -> Proposing[None]:
    if loop.kind not in ("serial", kind):
        raise ScheduleError(
            f"loop {loop.var} is already {'bound to ' * bool(loop.axis)}{loop.kind}; split it, and"
            " mark each part"
        )
    if is_piece(loop) and kind not in (
        "parallel",
        *BLOCK_AXES,
    ):  # neighbouring lanes and threads should have plain indices
        program = yield from with_remainders(program)
        loop = loop_with_id(program, loop)
    yield Annotated(swap(program, loop, replace(loop, kind=kind)))


@primitive(Annotated, Reordered)
def parallel(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations on threads. Refused if one writes an element that another touches.

    A temporary that carries no value into, out of or between the iterations is private to each, and
    is no race.
    """
    yield from _marked(program, loop, "parallel")


@primitive(Annotated, Reordered)
def vectorize(program: Program, loop: For) -> Proposing[None]:
    """Runs a loop's iterations in the lanes of vectors.

    The extent may be anything; a tail is masked.

    The conditions are those of `parallel`, but a reduction's loop is allowed: its lanes are
    combined as a tree.
    """
    yield from _marked(program, loop, "vectorized")


@primitive(Annotated, Reordered)
def unroll(program: Program, loop: For) -> Proposing[None]:
    """Repeats a loop's body in the generated code. The extent must be a constant."""
    yield from _marked(program, loop, "unrolled")


@primitive(Annotated, Reordered)
def bind(program: Program, loop: For, thread_axis: str) -> Proposing[None]:
    """Runs a loop's iterations on a GPU's blocks or threads: "blockIdx.x" to "threadIdx.z", "warp"
    or "warpgroup".

    The conditions are those of `parallel`, but a reduction's loop may go to a threadIdx: its
    threads combine as a tree.
    """
    if thread_axis not in BOUND:
        raise ScheduleError(unknown("axis", thread_axis, BOUND))
    yield from _marked(program, loop, thread_axis)


@primitive(Annotated)
def pipeline(program: Program, loop: For, stages: int) -> Proposing[None]:
    """Runs the copies to shared memory that a loop starts with `stages - 1` iterations ahead, into
    a ring of that many slots.

    The copies must fill temporaries that are private to an iteration, from buffers that the loop
    does not write.
    """
    if whole_number(stages, "stages") > MOST_STAGES:
        raise ScheduleError(f"a pipeline has {MOST_STAGES} stages at most")
    yield Annotated(swap(program, loop, replace(loop, stages=stages)))


@primitive(Annotated)
def tensorize(program: Program, loop: For, intrinsic: str) -> Proposing[None]:
    """Replaces a loop's nest by an instruction.

    The nest must compute what the intrinsic's description does, in any order.

    The loops stay in the program, and later steps must keep the match. `build` checks the operands'
    scopes and layouts.
    """
    yield Annotated(swap(program, loop, replace(loop, intrinsic=intrinsic_named(intrinsic).name)))


@primitive(Annotated)
def prefetch(program: Program, loop: For, buffer: Buffer, ahead: int = 1) -> Proposing[None]:
    """At the start of each iteration, asks the CPU for the part of a buffer that the iteration
    `ahead` later touches.
    """
    if buffer.name not in touched(loop.body):
        raise ScheduleError(f"nothing in loop {loop.var} touches {buffer.name}")
    if is_piece(loop):
        raise ScheduleError(
            f"loop {loop.var} is part of a fusion of symbolic extents, so what one iteration"
            " touches is not known"
        )
    yield Annotated(
        swap(
            program,
            loop,
            replace(
                loop, prefetches=(*loop.prefetches, (buffer.name, whole_number(ahead, "ahead", 0)))
            ),
        )
    )
