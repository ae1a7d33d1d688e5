"""Reads the counterexample in a refusal, as `tir.analysis.witness` words it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tir.errors import ProgramError, ScheduleError
from tir.running.executions import Element

END_OF_STEP = re.compile(r"\) (?:would change the result|is refused): ")
AXES = r"\((?:[^\s=,()]+=-?\d+(?:, )?)+\)"  # (i=0, j=-1)
SIZES = re.compile(r"with ((?:[^\s=,]+=\d+, )+)")  # with M=2, N=3,
ACCESS = re.compile(r"(?:read|write|update)s (?P<buffer>[^\s\[]+)\[(?P<indices>[-\d, ?()]*)\]")


class Instance(NamedTuple):
    block: str
    axes: tuple[int, ...]


class Counterexample(NamedTuple):
    words: str  # the refusal's first line
    sizes: dict[str, int]
    instances: list[Instance]  # one or two; the one depended on comes first
    element: Element | None  # that they touch


def read_counterexample(error: ScheduleError, blocks: Collection[str]) -> Counterexample:
    """`blocks` has the names of the program's blocks."""
    if not isinstance(error, ScheduleError):
        raise ProgramError(
            f"refusal takes the ScheduleError that a step raised, not a {type(error).__name__}"
        )
    words = str(error).partition("\n")[0]
    reason = END_OF_STEP.split(words, maxsplit=1)[-1]
    mention = _mention_of_instance(blocks)
    instances: list[Instance] = []
    for found in mention.finditer(reason):
        if found["block"]:
            instances.append(Instance(found["block"], _values(found["axes"] or "")))
        elif instances:
            instances.append(Instance(instances[-1].block, _values(found["other_axes"] or "")))
    if not instances:
        raise ProgramError(
            f"this refusal names no execution of this program, so there is nothing to mark: {words}"
        )
    # The blocks' names are taken out, as they might look like sizes or accesses.
    rest = mention.sub("", reason)
    return Counterexample(words, _sizes(rest), instances[:2][::-1], _element(rest))


def _mention_of_instance(blocks: Collection[str]) -> re.Pattern[str]:
    """Matches `block B at (i=1)`, `block B` if it has no axes, and `which (i=2)` after those."""
    # A block's name may hold any text, so only the program's names can tell where one ends.
    names = "|".join(map(re.escape, sorted(blocks, key=len, reverse=True)))
    without_axes = r"(?= (?:read|write|update)s| would |\.$)"
    named = rf"block (?P<block>{names})(?: at (?P<axes>{AXES})|{without_axes})"
    return re.compile(rf"{named}|which (?P<other_axes>{AXES})")


def _values(axes: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"=(-?\d+)", axes)))


def _sizes(text: str) -> dict[str, int]:
    found = SIZES.search(text)
    if found is None:
        return {}
    return {name: int(value) for name, value in re.findall(r"([^\s=,]+)=(\d+)", found[1])}


def _element(text: str) -> Element | None:
    found = ACCESS.search(text)
    if found is None:
        return None
    indices = re.findall(r"-?\d+|\?", found["indices"])
    return found["buffer"], tuple(None if index == "?" else int(index) for index in indices)
