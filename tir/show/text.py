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
    """A program, a trace or a kernel's source: all of it, or `context` lines on each side of the
    first that holds `around`.
    """
    if not isinstance(what, Code):
        raise ProgramError(
            f"expected a program, a schedule, a trace or a kernel, not a {type(what).__name__}"
        )
    what = what.program if isinstance(what, Schedule) else what
    if isinstance(what, Kernel):
        listing = source_listing(what.source)
    else:
        listing = (
            Listing(printer.program(what, marked=()))
            if isinstance(what, Program)
            else Listing(str(what))
        )
    if around is None:
        return listing
    if not isinstance(around, str) or around not in listing.text:
        raise ProgramError(f"no line holds the text {around!r}")
    line = listing.text.partition(around)[0].count("\n") if around else 0
    return listing[max(line - _lines(context), 0) : line + context + 1]


def diff(before: Code, after: Code, /, context: int = 3) -> Listing:
    """The lines that differ, with `context` lines around them.

    To see what a step did, keep `sch.program` from before it.
    """
    old, new = code(before), code(after)
    if old.language != new.language:
        raise ProgramError("a kernel can be compared only with another kernel")
    found = list(
        difflib.unified_diff(
            old.text.split("\n"), new.text.split("\n"), n=_lines(context), lineterm=""
        )
    )
    lines = [
        " ..." if line.startswith("@@") else line for line in found[3:]
    ]  # past the file names and the first hunk's header
    return (
        Listing("\n".join(lines), new.language, is_diff=True)
        if lines
        else Listing("no difference", "text")
    )


def _lines(context: int) -> int:
    if not isinstance(context, int) or context < 0:
        raise ProgramError(f"context is a number of lines, not {context!r}")
    return context
