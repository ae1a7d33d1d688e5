"""What a schedule may leave open, and how a search decides it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tir.errors import ScheduleError
from tir.schedule.primitives.counts import whole_number

UNSET: Any = ...  # None can be a candidate


@dataclass(frozen=True)
class Choice:
    """Values are told apart by their `repr`, since 1 == 1.0 == True."""

    candidates: tuple[Any, ...]
    default: Any

    @staticmethod
    def among(candidates: Any, default: Any) -> "Choice":
        if not isinstance(candidates, tuple) or not candidates:
            raise ScheduleError(
                "the candidates are a list with at least one value, such as [4, 8], not"
                f" {candidates!r}"
            )
        default = candidates[0] if default is UNSET else default
        if not _is_plain(values := (*candidates, default)):
            raise ScheduleError(
                "a candidate is a number, a string, None or a list of such; to choose a loop,"
                " choose its position"
            )
        return Choice(tuple({repr(value): value for value in values}.values()), default)

    def has(self, value: Any) -> bool:
        return repr(value) in map(repr, self.candidates)

    def given(self, decisions: Mapping[str, Any], name: str) -> Any:
        """The nearest to what is wanted: the candidates may have changed with an earlier decision
        since the search saw them.
        """
        if self.has(wanted := decisions.get(name, self.default)):
            return wanted
        if all(type(value) is int and value > 0 for value in (wanted, *self.candidates)):
            return min(self.candidates, key=lambda value: abs(math.log(value / wanted)))
        return self.default


@dataclass(frozen=True)
class Decisions:
    """Drives a schedule.

    Its copies share it, so `met` also has the choices of steps that were taken back.
    """

    wanted: Mapping[str, Any]
    met: dict[str, Choice] = field(default_factory=dict)

    def decide(self, name: str, choice: Choice) -> Any:
        self.met[name] = choice
        return choice.given(self.wanted, name)

    @property
    def changed(self) -> dict[str, Any]:
        """The decisions made that are not the default."""
        made = {name: choice.given(self.wanted, name) for name, choice in self.met.items()}
        return {
            name: value
            for name, value in made.items()
            if repr(value) != repr(self.met[name].default)
        }


def tile_sizes(extent: object, least: int, most: int, multiple: int) -> Sequence[int]:
    """Sizes in steps of about 1.4, each also shrunk until the last tile is as full as it can be,
    and the extent's divisors.
    """
    least, most, multiple = (
        whole_number(*pair) for pair in ((least, "least"), (most, "most"), (multiple, "multiple"))
    )
    low, high = -(-least // multiple), most // multiple  # all is in units of `multiple` from here
    if low > high:
        raise ScheduleError(f"no multiple of {multiple} lies between {least} and {most}")
    sizes = {
        size for power in range(31) for size in (1 << power, 3 << power) if low <= size <= high
    } | {low, high}
    if isinstance(extent, int):
        whole = max(-(-extent // multiple), 1)
        sizes |= {-(-whole // -(-whole // size)) for size in sizes}
        sizes |= {size for size in range(low, min(high, 1024) + 1) if whole % size == 0}
        sizes = {max(min(size, whole), low) for size in sizes}
    return [size * multiple for size in sorted(sizes)]


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if type(value) is tuple
        else value is None or type(value) in (bool, int, float, str)
    )
