"""Threads and vectors for the nests on a CPU that no other rule has taken."""

from collections.abc import Iterable

from tir.ir.stmt import For
from tir.ir.tree import changed_nests
from tir.schedule.estimates import likely_work
from tir.schedule.rules.cpu.channels import vectorize_across_channels
from tir.schedule.rules.cpu.columns import move_columns_inwards
from tir.schedule.rules.cpu.recurrences import overlap_recurrence
from tir.schedule.rules.cpu.threads import share_among_threads
from tir.schedule.rules.cpu.vectors import FEW_TERMS, vectorize_block
from tir.schedule.rules.nests import blocks_in, is_innermost, one_proof_budget
from tir.schedule.schedule import Schedule
from tir.targets.target import Target


def schedule(sch: Schedule, cpu: Target, nest: For) -> None:
    before, names = sch.program, blocks_in(nest)
    with one_proof_budget(nest):
        for name in names:
            with sch.attempt("columns innermost"):
                move_columns_inwards(sch, cpu, name)
        for part in changed_nests(before, sch.program) or (nest,):
            if isinstance(part, For) and cpu.threads > 1:
                share_among_threads(sch, cpu, part)
        vectorize_blocks(sch, cpu, names)


def vectorize_blocks(sch: Schedule, cpu: Target, names: Iterable[str]) -> None:
    """Where a recurrence forbids vectors, it overlaps several of those instead."""
    for name in names:
        with sch.attempt("channels"):
            vectorize_across_channels(sch, cpu, name)
        with sch.attempt("vectors") as tried:
            vectorize_block(sch, cpu, name)
        if tried.refusal:
            overlap_recurrence(sch, cpu, name)
            _unroll_if_short(sch, name)


def _unroll_if_short(sch: Schedule, name: str) -> None:
    loop = sch.get(last := sch.get_loops(name)[-1])
    is_short = isinstance(loop.extent, int) and likely_work(loop) <= FEW_TERMS
    if is_short and loop.kind == "serial" and is_innermost(loop):
        sch.unroll(last)
