"""Programs, traces and generated source, and the differences between them."""

import difflib
from typing import TypeAlias

from tir.codegen import Kernel
from tir.errors import ProgramError
from tir.ir import printer
from tir.ir.listing import Listing, source_listing
from tir.ir.program import Program
from tir.schedule import Schedule, Trace

Code: TypeAlias = Program | Schedule | Trace | Kernel


def code(what: Code, /, around: str | None = None, context: int = 8) -> Listing:
    """The text of a program or a trace, or a kernel's source.

    With `around`, only `context` lines on each side of the first line that holds that text.
    """
    listing = _listing(what)
    if around is None:
        return listing
    if not isinstance(around, str) or around not in listing.text:
        raise ProgramError(f"no line holds the text {around!r}")
    _check_context(context)
    line = listing.text.count("\n", 0, listing.text.index(around))
    return listing[max(line - context, 0) : line + context + 1]


def diff(before: Code, after: Code, /, context: int = 3) -> Listing:
    """The lines that differ, with `context` lines around them.

    To see what a step did, keep `sch.program` from before it.
    """
    old, new = code(before), code(after)
    if old.language != new.language:
        raise ProgramError("a kernel can be compared only with another kernel")
    _check_context(context)
    old_lines, new_lines = old.text.split("\n"), new.text.split("\n")
    unified = list(difflib.unified_diff(old_lines, new_lines, n=context, lineterm=""))
    # The first three lines are the files' names and the first hunk's header.
    lines = [" ..." if line.startswith("@@") else line for line in unified[3:]]
    if not lines:
        return Listing("no difference", "text")
    return Listing("\n".join(lines), new.language, is_diff=True)


def _listing(what: Code) -> Listing:
    match what:
        case Schedule():
            return _listing(what.program)
        case Program():
            return Listing(printer.program(what, marked=()))
        case Trace():
            return Listing(str(what))
        case Kernel():
            return source_listing(what.source)
    raise ProgramError(
        f"expected a program, a schedule, a trace or a kernel, not a {type(what).__name__}"
    )


def _check_context(context: int) -> None:
    if not isinstance(context, int) or context < 0:
        raise ProgramError(f"context is a number of lines, not {context!r}")
