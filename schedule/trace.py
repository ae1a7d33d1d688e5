"""The steps that made a schedule."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from tir.errors import ScheduleError
from tir.ir.expr import Op
from tir.ir.printer import layout_text
from tir.ir.program import IndexMap
from tir.ir.traversal import find, size_names
from tir.ir.tree import claim
from tir.schedule import trace_json
from tir.schedule.handles import LoopHandle, loops_among

CHOICES = ("sample_categorical", "sample_tile")
# The steps between these two were taken on the part that `Schedule.group` gave.
GROUP, END_OF_GROUP = "group", "end_group"
STEP_NAMES = {"get_loops", GROUP, END_OF_GROUP, *CHOICES}  # the primitives add their own


class Scheduling(Protocol):
    """What a trace needs of a Schedule, besides a method for each step."""

    def copy(self) -> Scheduling: ...
    def group(self, *args: Any, **keywords: Any) -> AbstractContextManager[Scheduling]: ...


@dataclass(frozen=True, slots=True)
class Step:
    """One call on a Schedule.

    Blocks and buffers stand as their names, and a layout as an IndexMap.
    """

    name: str
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    result: LoopHandle | tuple[LoopHandle, ...] = ()  # only loops need a variable

    @property
    def loops_made(self) -> tuple[LoopHandle, ...]:
        return self.result if isinstance(self.result, tuple) else (self.result,)

    def call(self, names: Mapping[LoopHandle, str] = {}) -> str:
        """The call as Python. `names` are the variables that hold loops."""
        positional = [_spelled(value, names) for value in self.args]
        named = [f"{key}={_spelled(value, names)}" for key, value in self.keywords]
        return f"{self.name}({', '.join(positional + named)})"

    def summary(self) -> str:
        """The call, for a message: without the text of a program, or a long list of repeats."""
        if self.name == GROUP:
            return Step(GROUP, self.args).call()
        return "rewrite(...)" if self.name == "rewrite" else self.call()


def _spelled(value: Any, names: Mapping[LoopHandle, str]) -> str:
    match value:
        case LoopHandle(name):
            return names.get(value, name)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case ((str(), IndexMap()), *_):
            times = [f"{name!r}: {layout_text(time)}" for name, time in value]
            return "{" + ", ".join(times) + "}"
        case tuple():
            return f"[{', '.join(_spelled(one, names) for one in value)}]"
        case IndexMap():
            return layout_text(value)
    return repr(value)


@dataclass(frozen=True, slots=True, repr=False)
class Trace:
    """`str(trace)` is Python that repeats the steps on a Schedule called `sch`."""

    steps: tuple[Step, ...] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __repr__(self) -> str:
        return _as_python(self.steps)

    @property
    def decisions(self) -> dict[str, Any]:
        """The value of each choice, by name."""
        choices = (dict(step.keywords) for step in self.steps if step.name in CHOICES)
        return {
            choice["name"]: choice["decision"]
            for choice in choices
            if choice.keys() >= {"name", "decision"}
        }

    def _repr_html_(self) -> str:
        from tir.ir.listing import Listing  # Pygments is slow to load

        return Listing(str(self))._repr_html_()

    def to_json(self) -> str:
        rows = [(step.name, step.args, step.keywords, step.result) for step in self.steps]
        return trace_json.encode(rows)

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        """Reads what `to_json` wrote. Nothing is executed, and nothing is proved until `apply`."""
        steps = tuple(Step(*fields) for fields in trace_json.decode(text, frozenset(STEP_NAMES)))
        marks = [step.name for step in steps if step.name in (GROUP, END_OF_GROUP)]
        if marks != [GROUP, END_OF_GROUP] * (len(marks) // 2):
            raise ScheduleError("this is not a trace: each group must end before the next starts")
        return Trace(steps)

    def apply(self, sch: Scheduling) -> None:
        """Repeats the steps, proving each again.

        If one is refused, the schedule stays as it was.
        """
        replay = _Replay(sch.copy())
        for number, step in enumerate(self.steps, 1):
            try:
                replay.take(step)
            except (ScheduleError, TypeError) as error:
                raise ScheduleError(
                    f"step {number} of the trace, {step.summary()}, does not fit this program:"
                    f" {error}"
                ) from None
        if replay.current is not replay.whole:
            raise ScheduleError("the trace ends inside a group")
        vars(sch).update(vars(replay.whole))


def _as_python(steps: tuple[Step, ...]) -> str:
    lines = []
    if sizes := size_names([step.args for step in steps]):
        lines += ["import tir", f"{', '.join(sizes)}, = tir.sizes({', '.join(map(repr, sizes))})"]
    elif any(one.name in ("minimum", "maximum") for step in steps for one in find(step.args, Op)):
        lines.append("import tir")
    taken = {"sch", "tir", "float", *sizes, *keyword.kwlist}
    if any(step.name == GROUP for step in steps):
        taken.add("part")
    names: dict[LoopHandle, str] = {}
    indent, receiver, taken_here = "", "sch", taken
    for step in steps:
        if step.name == GROUP:
            lines.append(f"with sch.{step.call()} as part:")
            # A group's loops are gone after it, so the next can have their variables.
            indent, receiver, taken_here = "    ", "part", set(taken)
        elif step.name == END_OF_GROUP:
            if lines[-1].startswith("with "):
                lines.append("    pass")
            indent, receiver, taken_here = "", "sch", taken
        else:
            call = f"{receiver}.{step.call(names)}"
            for loop in step.loops_made:
                if loop not in names:
                    names[loop] = claim(loop.name, taken_here)
            lines.append(indent + _assignment(step, names) + call)
    return "\n".join(lines)


def _assignment(step: Step, names: Mapping[LoopHandle, str]) -> str:
    """What stands before the call, to take the loops that it gives."""
    targets = ", ".join(names[loop] for loop in step.loops_made)
    if isinstance(step.result, tuple) and len(step.result) == 1:
        return f"({targets},) = "
    return f"{targets} = " if targets else ""


class _Replay:
    def __init__(self, whole: Scheduling) -> None:
        self.whole = whole
        self.current = whole  # or the part of the group that is open
        self.group = ExitStack()
        self.loops: dict[LoopHandle, LoopHandle] = {}  # for each of the trace's, the schedule's

    def resolved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.resolved, value))
        return self.loops[value] if isinstance(value, LoopHandle) else value

    def take(self, step: Step) -> None:
        args = self.resolved(step.args)
        keywords = {key: self.resolved(value) for key, value in step.keywords}
        result = None
        if step.name == GROUP:
            self.current = self.group.enter_context(self.current.group(*args, **keywords))
        elif step.name == END_OF_GROUP:
            self.group.close()
            self.current = self.whole
        else:
            result = getattr(self.current, step.name)(*args, **keywords)
        made = loops_among(result)
        if len(made) != len(step.loops_made):
            raise ScheduleError(
                f"it gave {len(step.loops_made)} loops then, and gives {len(made)} here"
            )
        self.loops.update(zip(step.loops_made, made, strict=True))
