"""Makes one store of the arms of an `if`, so that it is known which elements are written."""

import itertools

from tir.analysis.branches import merged_branches
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.schedule.rules.nests import handle
from tir.schedule.schedule import Schedule
from tir.targets.target import Target


def merge(sch: Schedule, target: Target, nest: For) -> None:
    """Vectors then blend two values, where they would have made two masked stores."""
    while first := _first_arm(sch.get(handle(nest))):
        sch.merge_branches(first.name)


def _first_arm(nest: For) -> Block | None:
    for loop in find(nest, For):
        for one, other in itertools.pairwise(loop.body):
            if isinstance(one, Block) and isinstance(other, Block) and merged_branches(one, other):
                return one
    return None
