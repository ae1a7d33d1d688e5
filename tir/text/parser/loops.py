"""From the arguments of `range`, `tir.grid` and their like to loops, which all have a step of 1."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tir.errors import ProgramError
from tir.ir.arith import ceil_div, simplify
from tir.ir.dtypes import index
from tir.ir.expr import Expr, cast, dtype_of
from tir.ir.stmt import LoopKind
from tir.text.draft import Draft
from tir.text.language import LOOPS

LOOP_FORMS = ("range", "grid", *LOOPS)


class Range(NamedTuple):
    """`for name in range(start, stop, step)`."""

    name: str
    start: Expr
    stop: Expr
    step: int = 1
    kind: LoopKind = "serial"


def ranges_of(form: str, names: list[str] | None, args: list[Expr]) -> list[Range]:
    """The loops of `for names in form(*args)`. `names` is None if the target is anything else."""
    if names is None or len(names) != (len(args) if form == "grid" else 1):
        raise ProgramError("a loop needs one variable for each extent")
    if form == "grid":
        return [Range(name, 0, extent) for name, extent in zip(names, args, strict=True)]
    (name,) = names
    kind = form if form in LOOPS else "serial"
    match args:
        case [stop]:
            return [Range(name, 0, stop, kind=kind)]
        case [start, stop]:
            return [Range(name, start, stop, kind=kind)]
        case [start, stop, int() as step] if step != 0:
            return [Range(name, start, stop, step, kind)]
    raise ProgramError(
        "a range takes a stop, or a start, a stop and a step; the step is a constant other than 0"
    )


@contextmanager
def open_range(draft: Draft, loop: Range) -> Iterator[Expr]:
    """Opens a loop, and gives what its name stands for in the text."""
    if loop.step == 1:
        with draft.loop(loop.name, loop.start, loop.stop, loop.kind) as var:
            yield var
        return
    start, stop = _widened(loop.start), _widened(loop.stop)
    distance = stop - start if loop.step > 0 else start - stop
    with draft.loop(loop.name, 0, ceil_div(distance, abs(loop.step)), loop.kind) as count:
        yield simplify(start + count * loop.step)


def _widened(bound: Expr) -> Expr:
    """A bound that is no integer stays as it is, for the draft to refuse."""
    return cast(bound, index) if dtype_of(bound).is_integer else bound
