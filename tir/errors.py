"""The errors that users see."""

import difflib
import inspect
import warnings
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that this package raises on purpose."""


class ProgramError(Error):
    """A program is not valid."""


class ScheduleError(Error):
    """A schedule step was refused. The schedule is as it was before the step."""


class BuildError(Error):
    """A program could not be compiled."""


class TargetLimit(BuildError):
    """A program is valid, but asks for what the target's hardware or one of its instructions cannot
    do.
    """


class CallError(Error):
    """A kernel was given arguments that do not fit it."""


class ValidationError(Error):
    """A kernel crashed, or its result differs from the reference's."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a mistyped name, with the near ones."""
    names = list(known)
    near = difflib.get_close_matches(str(name), names) or names[:12]
    return f"there is no {kind} named {name!r}" + (
        f"; did you mean {', '.join(near)}?" if near else ""
    )


def warn(message: str) -> None:
    """A UserWarning that points at the nearest caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tir."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
