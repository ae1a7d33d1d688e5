"""The errors that users see."""

import difflib
import inspect
import warnings
from collections.abc import Iterable

MOST_LISTED = 8  # names that a message lists although none of them is near the one given


class Error(Exception):
    """The base of every error that this package raises on purpose."""


class ProgramError(Error):
    """A program is not valid."""


class ScheduleError(Error):
    """A schedule step was refused. The schedule is as it was before the step."""


class BuildError(Error):
    """A program could not be compiled."""


class TargetLimit(BuildError):
    """A valid program asks for what the target's hardware or one of its instructions cannot do."""


class CallError(Error):
    """A kernel was given arguments that do not fit it."""


class OutOfBounds(CallError):
    """An index from data has left the buffer of this name."""

    def __init__(self, buffer: str) -> None:
        super().__init__(buffer)
        self.buffer = buffer

    def __str__(self) -> str:
        return f"an index of {self.buffer} is out of bounds; the outputs hold nothing meaningful"


class ValidationError(Error):
    """A kernel crashed, or its result differs from the reference's."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that does not exist.

    It suggests the known names that are near. If none is, it lists all of a few, and none of many.
    """
    names = list(dict.fromkeys(known))
    advice = suggestion(name, names)
    if not advice and 0 < len(names) <= MOST_LISTED:
        advice = f"; try {_alternatives(names)}"
    return f"there is no {kind} named {name!r}{advice}"


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a message, such as "; did you mean exp?", or nothing if no known name is near."""
    near = _near_names(str(name), list(known))
    return f"; did you mean {_alternatives(near)}?" if near else ""


def _near_names(name: str, names: list[str]) -> list[str]:
    """The nearest first. Case makes no difference."""
    lowered = dict.fromkeys(one.lower() for one in names)
    if name.lower() in lowered:
        near = [name.lower()]
    else:
        near = difflib.get_close_matches(name.lower(), list(lowered))
    return [one for match in near for one in names if one.lower() == match and one != name]


def _alternatives(names: list[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def warn(message: str) -> None:
    """A UserWarning that points at the nearest caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tir."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
