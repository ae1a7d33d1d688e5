"""Primitives that say how a loop runs. What each promises is proved here and again after every later step."""

from dataclasses import replace

from tir.analysis.unravel import is_piece
from tir.errors import ScheduleError
from tir.schedule.primitives.proofs import whole_number
from tir.stmt import Buffer, For, LoopKind, Program
from tir.tree import swap, touched


def _marked(program: Program, loop: For, kind: LoopKind) -> Program:
    if loop.kind not in ("serial", kind):
        raise ScheduleError(f"loop {loop.var} is already {loop.kind}; split it, and mark each part")
    return swap(program, loop, replace(loop, kind=kind))


def parallel(program: Program, loop: For) -> Program:
    """Runs a loop's iterations on threads. Refused if one writes an element that another touches.

    A temporary that carries no value into, out of or between the iterations is private to each, and is no race.
    """
    return _marked(program, loop, "parallel")


def vectorize(program: Program, loop: For) -> Program:
    """Runs a loop's iterations in the lanes of vectors. The extent may be anything; a tail is masked.

    The conditions are those of `parallel`, but a reduction's loop is allowed: its lanes are combined as a tree.
    """
    return _marked(program, loop, "vectorized")


def unroll(program: Program, loop: For) -> Program:
    """Repeats a loop's body in the generated code. The extent must be a constant."""
    return _marked(program, loop, "unrolled")


def prefetch(program: Program, loop: For, buffer: Buffer, ahead: int = 1) -> Program:
    """At the start of each iteration, asks the CPU for the part of a buffer that the iteration `ahead` later touches."""
    if buffer.name not in touched(loop.body):
        raise ScheduleError(f"nothing in loop {loop.var} touches {buffer.name}")
    if is_piece(loop):
        raise ScheduleError(
            f"loop {loop.var} is part of a fusion of symbolic extents, so what one iteration touches is not known"
        )
    return swap(program, loop, replace(loop, prefetches=(*loop.prefetches, (buffer.name, whole_number(ahead, "ahead", 0)))))
