"""What the back end has compiled, and what it has left to PyTorch."""

from collections import Counter
from dataclasses import dataclass, field

from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find
from tir.schedule import Trace

MOST_NAMES = 6  # of blocks, in a group's line


@dataclass(frozen=True)
class Group:
    """Some loop nests that are scheduled together. Equal ones elsewhere share the schedule."""

    program: Program  # before any step
    steps: Trace
    origin: str  # of the steps: "rules", "records" or "hand"

    def __repr__(self) -> str:
        names = [block.name for block in find(self.program.body, Block)]
        listed = ", ".join(names[:MOST_NAMES]) + (", ..." if len(names) > MOST_NAMES else "")
        return f"{listed} ({len(self.steps)} steps by {self.origin})"


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch."""

    operator: str
    reason: str
    place: str  # in the user's source, if it is known

    def __repr__(self) -> str:
        return f"{self.operator}: {self.reason}" + (f" ({self.place})" if self.place else "")


@dataclass(eq=False)
class Report:
    """Give one as `options={"report": report}`, and each graph that is compiled adds to it."""

    programs: list[Program] = field(default_factory=list)  # of the kernels, as scheduled
    groups: list[Group] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"Kernels: {len(self.programs)}", "Groups:"]
        lines += [f"  {number}: {group}" for number, group in enumerate(self.groups)]
        lines.append("Left to PyTorch:" if self.fallbacks else "Left to PyTorch: nothing")
        for fallback, count in Counter(self.fallbacks).items():
            lines.append(f"  {fallback}" + (f", {count} times" if count > 1 else ""))
        return "\n".join(lines)
