"""What a schedule may leave open, and how a search decides it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tir.errors import ScheduleError
from tir.schedule.primitives.counts import whole_number

UNSET: Any = ...  # None can be a candidate
LARGEST_DIVISOR = 1024  # that is looked for as a tile's size


@dataclass(frozen=True)
class Choice:
    """The values that one decision may take. `repr` tells them apart, since 1 == 1.0 == True."""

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
        values = (*candidates, default)
        if not _is_plain(values):
            raise ScheduleError(
                "a candidate is a number, a string, None or a list of such; to choose a loop,"
                " choose its position"
            )
        return Choice(tuple({repr(value): value for value in values}.values()), default)

    def has(self, value: Any) -> bool:
        return repr(value) in map(repr, self.candidates)

    def given(self, decisions: Mapping[str, Any], name: str) -> Any:
        """The candidate nearest to the value that the decisions give this choice.

        An earlier decision may have changed the candidates since the search saw them.
        """
        wanted = decisions.get(name, self.default)
        if self.has(wanted):
            return wanted
        if all(type(value) is int and value > 0 for value in (wanted, *self.candidates)):
            return min(self.candidates, key=lambda value: abs(math.log(value / wanted)))
        return self.default


@dataclass(frozen=True)
class Decisions:
    """The values that a search wants for a schedule's choices, and the choices met so far.

    A schedule's copies share it, so `met` also has the choices of steps that were taken back.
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
    """The sizes worth trying for the tiles of a loop.

    They rise in steps of about 1.4. For a known extent, each is also shrunk until the last tile is
    as full as it can be, and the extent's divisors are added.
    """
    least, most = whole_number(least, "least"), whole_number(most, "most")
    multiple = whole_number(multiple, "multiple")
    # From here on, all is in units of `multiple`.
    low, high = _ceil_div(least, multiple), most // multiple
    if low > high:
        raise ScheduleError(f"no multiple of {multiple} lies between {least} and {most}")
    steps = [factor << power for power in range(31) for factor in (1, 3)]
    sizes = {low, high, *(size for size in steps if low <= size <= high)}
    if isinstance(extent, int):
        whole = max(_ceil_div(extent, multiple), 1)
        tile_counts = [_ceil_div(whole, size) for size in sizes]
        sizes |= {_ceil_div(whole, count) for count in tile_counts}
        sizes |= {size for size in range(low, min(high, LARGEST_DIVISOR) + 1) if whole % size == 0}
        sizes = {max(min(size, whole), low) for size in sizes}
    return [size * multiple for size in sorted(sizes)]


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _is_plain(value: Any) -> bool:
    """Whether JSON can store it."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
