"""The steps that made a schedule."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tir.errors import ScheduleError
from tir.ir.printer import layout_text
from tir.ir.program import IndexMap
from tir.ir.traversal import size_names
from tir.ir.tree import claim
from tir.schedule import trace_json
from tir.schedule.handles import LoopHandle

CHOICES = ("sample_categorical", "sample_tile")
STEP_NAMES = {"get_loops", *CHOICES}  # and those of the primitives, which add themselves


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
        def spelled(value: Any) -> str:
            if isinstance(value, LoopHandle):
                return names.get(value, value.name)
            if isinstance(value, float) and not math.isfinite(value):
                return f'float("{value}")'
            if isinstance(value, tuple):
                return f"[{', '.join(map(spelled, value))}]"
            return layout_text(value) if isinstance(value, IndexMap) else repr(value)

        return f"{self.name}({', '.join([*map(spelled, self.args), *(f'{key}={spelled(value)}' for key, value in self.keywords)])})"

    def summary(self) -> str:
        """The call, for a message: without the text of a program."""
        return "rewrite(...)" if self.name == "rewrite" else self.call()


@dataclass(frozen=True, slots=True, repr=False)
class Trace:
    """`str(trace)` is Python that repeats the steps on a Schedule called `sch`."""

    steps: tuple[Step, ...] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __repr__(self) -> str:
        sizes = size_names([step.args for step in self.steps])
        lines = (
            ["import tir", f"{', '.join(sizes)}, = tir.sizes({', '.join(map(repr, sizes))})"]
            if sizes
            else []
        )
        names: dict[LoopHandle, str] = {}
        taken = {"sch", "tir", "float", *sizes, *keyword.kwlist}
        for step in self.steps:
            call = f"sch.{step.call(names)}"
            names.update(
                {loop: claim(loop.name, taken) for loop in step.loops_made if loop not in names}
            )
            targets = ", ".join(names[loop] for loop in step.loops_made)
            lines.append(
                f"{f'({targets},)' if step.result == step.loops_made and len(step.loops_made) == 1 else targets}"
                f" = {call}"
                if targets
                else call
            )
        return "\n".join(lines)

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
        from tir.ir.listing import Listing

        return Listing(str(self))._repr_html_()

    def to_json(self) -> str:
        return trace_json.encode(
            [(step.name, step.args, step.keywords, step.result) for step in self.steps]
        )

    @staticmethod
    def from_json(text: str | bytes) -> Trace:
        """Reads what `to_json` wrote. Nothing is executed, and nothing is proved until `apply`."""
        return Trace(
            tuple(Step(*fields) for fields in trace_json.decode(text, frozenset(STEP_NAMES)))
        )

    def apply(self, sch: Any) -> None:
        """Repeats the steps, proving each again.

        If one is refused, the schedule stays as it was.
        """
        trial = sch.copy()
        loops: dict[LoopHandle, LoopHandle] = {}

        def resolved(value: Any) -> Any:
            return (
                loops[value]
                if isinstance(value, LoopHandle)
                else tuple(map(resolved, value))
                if isinstance(value, tuple)
                else value
            )

        for number, step in enumerate(self.steps, 1):
            try:
                keywords = {key: resolved(one) for key, one in step.keywords}
                result = getattr(trial, step.name)(*map(resolved, step.args), **keywords)
                made = (
                    [result]
                    if isinstance(result, LoopHandle)
                    else result
                    if isinstance(result, list)
                    else []
                )
                if len(made) != len(step.loops_made):
                    raise ScheduleError(
                        f"it gave {len(step.loops_made)} loops then, and gives {len(made)} here"
                    )
            except (ScheduleError, TypeError) as error:
                raise ScheduleError(
                    f"step {number} of the trace, {step.summary()}, does not fit this program:"
                    f" {error}"
                ) from None
            loops.update(zip(step.loops_made, made, strict=True))
        vars(sch).update(vars(trial))
