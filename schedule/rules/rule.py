"""A rule: its name, the places where it is tried, and the steps that it takes at one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from tir.ir.stmt import Block, For
from tir.ir.tree import holding, touched, written
from tir.schedule.rules.nests import blocks_in, is_unscheduled, is_unscheduled_nest
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

Place = TypeVar("Place")  # a block, a loop, or a tuple of those


@dataclass(frozen=True)
class Rule(Generic[Place]):
    """`steps` returns at once from a place that does not concern the rule.

    If a place does, but does not fit, `steps` raises ScheduleError with the reason. Its steps are
    then taken back, and `explain` gives the reason.
    """

    name: str
    places: Callable[[Schedule], Iterable[Place]]
    steps: Callable[[Schedule, Target, Place], None]

    def apply(self, sch: Schedule, target: Target) -> None:
        for place in self.places(sch):
            with sch.attempt(self.name, *blocks_in(place)):
                self.steps(sch, target, place)


def each_block(sch: Schedule) -> Iterator[Block]:
    """The blocks that are there at the start, and are still unscheduled when their turn comes."""
    for name in blocks_in(sch.program.body):
        if is_unscheduled(sch, name):
            yield sch.get(name)


def each_nest(sch: Schedule) -> Iterator[For]:
    """The outermost loops that are unscheduled at the start, unless a step has replaced them."""
    for nest in sch.program.body:
        if isinstance(nest, For) and is_unscheduled_nest(nest) and holding(sch.program, nest.id):
            yield nest


def each_neighbour(sch: Schedule) -> Iterator[tuple[For, For]]:
    """Neighbouring unscheduled nests.

    If the rule makes one nest of a pair, that nest is the first of the next pair.
    """
    at = 0
    while at + 1 < len(sch.program.body):
        before = sch.program
        first, second = before.body[at : at + 2]
        if isinstance(first, For) and isinstance(second, For):
            if is_unscheduled_nest(first) and is_unscheduled_nest(second):
                yield first, second
        if len(sch.program.body) >= len(before.body):
            at += 1


def each_pair(sch: Schedule) -> Iterator[tuple[For, For]]:
    """Those neighbours of which the second uses what the first writes."""
    return (pair for pair in each_neighbour(sch) if written(pair[0]) & touched(pair[1]))
