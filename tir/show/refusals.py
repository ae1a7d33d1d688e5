"""Reads the counterexample in a refusal, as `tir.analysis.witness` words it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from tir.errors import ProgramError, ScheduleError
from tir.running.executions import Element

_VALUES = r"\(((?:[^\s=,()]+=-?\d+(?:, )?)+)\)"


class Refusal(NamedTuple):
    words: str
    sizes: dict[str, int]
    instances: list[
        tuple[str, tuple[int, ...]]
    ]  # one or two, with their blocks' names; the one depended on comes first
    element: Element | None  # that they touch


def read_refusal(error: ScheduleError, blocks: Collection[str]) -> Refusal:
    if not isinstance(error, ScheduleError):
        raise ProgramError(
            f"refusal takes the ScheduleError that a step raised, not a {type(error).__name__}"
        )
    words = str(error).partition("\n")[0]
    reason = re.split(r"\) (?:would change the result|is refused): ", words, maxsplit=1)[-1]
    # A block's name may hold any text, so only the names that the program has can tell where one
    # ends.
    names = "|".join(map(re.escape, sorted(blocks, key=len, reverse=True)))
    mention = re.compile(
        rf"block ({names})(?: at {_VALUES}|(?= (?:read|write|update)s| would |\.$))|which {_VALUES}"
    )
    instances: list[tuple[str, tuple[int, ...]]] = []
    for found in mention.finditer(reason):
        if name := found[1] or (instances and instances[-1][0]):
            instances.append(
                (name, tuple(map(int, re.findall(r"=(-?\d+)", found[2] or found[3] or ""))))
            )
    if not instances:
        raise ProgramError(
            f"this refusal names no execution of this program, so there is nothing to mark: {words}"
        )
    sizes = re.search(r"with ((?:[^\s=,]+=\d+, )+)", rest := mention.sub("", reason))
    touched = re.search(r"(?:read|write|update)s ([^\s\[]+)\[([-\d, ?()]*)\]", rest)
    return Refusal(
        words,
        {
            name: int(value)
            for name, value in re.findall(r"([^\s=,]+)=(\d+)", sizes[1] if sizes else "")
        },
        instances[:2][::-1],
        touched
        and (
            touched[1],
            tuple(None if one == "?" else int(one) for one in re.findall(r"-?\d+|\?", touched[2])),
        ),
    )
