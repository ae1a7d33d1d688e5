"""Loop nests that are planned, but not yet written."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tir.frontend.operators.indices import Shape, tidied
from tir.ir.expr import TRUE, Expr, Load
from tir.ir.traversal import find, rewrite


class Around(NamedTuple):
    """A loop from 0 around several stages."""

    var: str
    extent: Expr


@dataclass(frozen=True)
class Stage:
    """A loop nest, in the generic indices of `shape`, and those of `over` with the stem k."""

    target: Load
    shape: Shape
    value: Expr
    reducer: str | None = None
    over: Shape = ()
    most_plain_terms: float = math.inf  # a sum of more is written as a long sum
    is_product: bool = False
    is_whole: bool = True  # it writes each element of its buffer once
    guard: Expr = TRUE
    around: tuple[Around, ...] = ()  # outermost first; the stages of one loop are neighbours

    @functools.cached_property
    def reads(self) -> list[Load]:
        counts = [loop.extent for loop in self.around]
        return list(find((self.target.indices, self.value, self.guard, counts), Load))

    @functools.cached_property
    def buffers(self) -> set[str]:
        return {load.buffer for load in (self.target, *self.reads)}

    def tidied(self) -> "Stage":
        target, value, guard = tidied((self.target, self.value, self.guard), self.shape, self.over)
        return replace(self, target=target, value=value, guard=guard)

    def with_loads(self, rule: Callable[[Load], Expr | None]) -> "Stage":
        """`rule` gives what stands for a load or the target, or None."""
        counts = tuple(loop.extent for loop in self.around)
        parts = rewrite((self.target, self.value, self.guard, *counts), rule, Load)
        target, value, guard, *new_counts = parts
        around = tuple(map(Around, (loop.var for loop in self.around), new_counts))
        assert isinstance(target, Load)
        return replace(self, target=target, value=value, guard=guard, around=around)


def users_by_buffer(stages: Sequence[Stage]) -> dict[str, set[int]]:
    """The positions of the stages that read or write each buffer."""
    users = defaultdict(set)
    for at, stage in enumerate(stages):
        for name in stage.buffers:
            users[name].add(at)
    return users


def needed_for(outputs: Collection[str], stages: Sequence[Stage]) -> list[Stage]:
    """Leaves out the stages whose results reach no output, as after constant folding."""
    sources: dict[str, set[str]] = defaultdict(set)
    for stage in stages:
        sources[stage.target.buffer] |= stage.buffers
    needed, pending = set(outputs), list(outputs)
    while pending:
        new = sources[pending.pop()] - needed
        needed |= new
        pending += new
    return [stage for stage in stages if stage.target.buffer in needed]
