"""What the parser learns of a variable only after it has read the variable's first assignment.

The temporary for a variable depends on all that is ever assigned to it. So when an assignment
brings something new, that is noted here, and the text is read again from where the variable began.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tir.ir.dtypes import DType, index
from tir.ir.intervals import is_within, magnitude
from tir.text.parser.kinds import Kind

# One assignment may widen what is known of a variable this often. Then it counts as endless.
MOST_GROWTHS = 2
# An integer that grows endlessly by small steps is a counter: no run is long enough to take it
# past this bound.
MOST_COUNT = 2**56
MOST_STEP = 2**16


class Restart(Exception):
    """A finding changes how the statement that holds `cause` is read, and so all after it."""

    def __init__(self, cause: ast.expr) -> None:
        self.cause = cause


@dataclass
class Findings:
    """A variable goes by its origin, which is the target of its first assignment."""

    # All that may be in each variable that a loop or an `if` assigns again.
    kinds: dict[ast.expr, Mapping[DType, Kind]] = field(default_factory=dict)
    # For the target of each assignment, how often it has widened those kinds.
    growths: Counter[ast.expr] = field(default_factory=Counter)
    # The variables whose present type some use must know.
    tagged: set[ast.expr] = field(default_factory=set)
    # For the target of each loop, the outer names that a loop in its body takes as variables.
    taken_over: dict[ast.expr, set[str]] = field(default_factory=dict)

    def admit(self, origin: ast.expr, assignment: ast.expr, kinds: Iterable[Kind]) -> bool:
        """Notes what an assignment gives a variable, and says whether that is news."""
        known = self.kinds.get(origin, {})
        is_endless = self.growths[assignment] >= MOST_GROWTHS
        grown = dict(known)
        for kind in kinds:
            old = known.get(kind.dtype)
            grown[kind.dtype] = _grown(old, kind, is_endless)
        self.kinds[origin] = grown
        if grown == known:
            return False
        self.growths[assignment] += 1
        return True


def _grown(old: Kind | None, new: Kind, is_endless: bool) -> Kind:
    """A kind that covers both. If growth is endless it covers far more, so that rereading ends."""
    both = new if old is None else old.union(new)
    if old is not None and both.dtype is index:
        return _grown_integer(old, both, is_endless)
    return replace(both, literals=None) if is_endless and both != old else both


def _grown_integer(old: Kind, both: Kind, is_endless: bool) -> Kind:
    # A counter may step past its bounds without moving them.
    least, greatest = old.bounds
    if least == -MOST_COUNT:
        least -= MOST_STEP
    if greatest == MOST_COUNT:
        greatest += MOST_STEP
    is_within_a_step = is_within(both.bounds, (least, greatest))

    if old == Kind.any(index) or (is_within_a_step and both.literals == old.literals):
        return old
    if not is_endless:
        return both
    if magnitude(both.bounds) > MOST_COUNT + MOST_STEP:
        return replace(both, literals=None) if is_within_a_step else Kind.any(index)
    return Kind(index, (0 if both.bounds[0] >= 0 else -MOST_COUNT, MOST_COUNT))
