"""Automatic schedules, written with the public primitives alone."""

from tir.codegen.build import architecture_of
from tir.schedule.rules.contraction import schedule_contraction
from tir.schedule.schedule import Schedule
from tir.stmt import Block, Program
from tir.tree import find

__all__ = ["auto_schedule"]


def auto_schedule(program: Program, target: str = "c") -> Schedule:
    """A schedule for this machine, by rules alone. Loops that no rule fits are left as they are."""
    sch = Schedule(program)
    architecture_of(target, program)
    for name in [block.name for block in find(program.body, Block)]:
        schedule_contraction(sch, name)
    return sch
