"""The two spellings of a mask: a selection and an addition."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tir.analysis.bounds import unproved_accesses
from tir.analysis.dataflow import unwritten_read
from tir.analysis.definitions import opened, upstream
from tir.analysis.factors import is_zero
from tir.dtypes import DType
from tir.errors import ScheduleError, unknown
from tir.expr import FALSE, TRUE, Expr, Load, Op, cast, const, dtype_of, is_const, negate, number, select
from tir.schedule.primitives.proofs import Counterexample
from tir.schedule.primitives.skipping import assuming_finite
from tir.stack import recursive
from tir.stmt import Block, Program
from tir.tree import find, reads, rewrite, swap, touched, written

NO_MASKED_ROW = "no_masked_row"


def rewrite_mask(
    program: Program, block: Block, form: str, assume_finite: Sequence[str] = (), assume: Sequence[str] = ()
) -> Program:
    """Turns `x if keep else fill` into `x + (0 if keep else fill)` for the form "add", and back for "select".

    They are equal if `x + fill` is `fill` for every x that can occur. For -inf that needs x to be finite: name its
    buffers in `assume_finite`. For a finite fill that does not swallow x, also pass `assume=["no_masked_row"]`: that each
    row of the softmax that follows has a kept score so far above the masked ones that their weights are 0 in both forms.
    """
    if form not in ("add", "select"):
        raise ScheduleError(unknown("form", form, ("add", "select")))
    if not isinstance(assume, tuple) or not set(assume) <= {NO_MASKED_ROW}:
        raise ScheduleError(f'assume is a list, and the only assumption is "{NO_MASKED_ROW}", not {assume!r}')
    program, masks = assuming_finite(program, assume_finite), []

    def rule(node: Op) -> Expr | None:
        if not node.dtype.is_float or (mask := _as_selection(node) if form == "add" else _as_addition(program, node)) is None:
            return None
        keep, score, fill = mask
        masks.append(mask)
        score, zero = cast(score, node.dtype), const(0, node.dtype)
        _require_swallowed(program, block, score, cast(fill, node.dtype), assume_finite, bool(assume))
        return score + select(keep, zero, fill) if form == "add" else select(keep, score, fill)

    changed = swap(program, block, replace(block, value=rewrite(block.value, rule, Op)))
    if not masks:
        old = (
            "a selection of a score or a negative constant"
            if form == "add"
            else "the sum of a score and 0 or a negative constant"
        )
        raise ScheduleError(f"block {block.name} has no mask that is {old}")
    if any(unproved_accesses(one, block.name)[block.name] for one in (program, changed)):
        raise ScheduleError(f"the mask may decide whether block {block.name} reads out of bounds")
    for name in filter(changed.is_temporary, sorted(touched(reads(block)))):
        if fault := unwritten_read(changed, name):
            raise Counterexample(fault)
    return changed


def _is_fill(expr: Expr) -> bool:
    return is_const(expr) and number(expr) < 0


def _as_selection(node: Op) -> tuple[Expr, Expr, Expr] | None:
    """When a score is kept, the score, and the fill."""
    match node:
        case Op("select", (test, then, otherwise)) if is_const(then) != is_const(otherwise):
            found = (test, then, otherwise) if is_const(otherwise) else (negate(test), otherwise, then)
            return found if _is_fill(found[2]) else None
    return None


def _as_addition(program: Program, node: Op) -> tuple[Expr, Expr, Expr] | None:
    """One operand is a function of a single test, such as `(1 - keep) * fill`."""
    for score, added in (node.args, node.args[::-1]) if node.name in ("+", "-") else ():
        added = opened(
            program, -cast(added, node.dtype) if node.name == "-" else added, lambda load: _is_of_inputs(program, load)
        )
        tests = (part for kind in (Op, Load) for part in find(added, kind) if dtype_of(part).kind == "b")
        if (test := next(tests, None)) is None or is_const(score) or (node.name == "-" and score is not node.args[0]):
            continue
        values = [
            rewrite(added, lambda part, value=value: cast(value, dtype_of(test)) if part == test else None)  # type: ignore[misc]
            for value in (TRUE, FALSE)
        ]
        for keep, (kept, fill) in ((test, values), (negate(test), values[::-1])):
            if is_zero(kept) and _is_fill(fill):
                return keep, score, cast(fill, node.dtype)
    return None


def _is_of_inputs(program: Program, load: Load) -> bool:
    """Whether a temporary's definition has the same value at any time."""
    sources = upstream(program, {load.buffer}) - {load.buffer}
    return not sources & written(program.body)


def _greatest(dtype: DType) -> float:
    """The greatest size of a finite value."""
    if dtype.is_float:
        return float(np.nextafter(dtype.dtype.type(math.inf), dtype.dtype.type(0)))
    return float(max(map(abs, dtype.limits)))


@recursive
def _magnitude(expr: Expr, finite: Sequence[str]) -> float:
    """A bound on a value's size. It is NaN if the value may be."""
    dtype = dtype_of(expr)
    most = _greatest(dtype)
    if is_const(expr) or not dtype.is_float:
        return abs(float(number(expr))) if is_const(expr) else most
    if not isinstance(expr, Op):
        return most if isinstance(expr, Load) and expr.buffer in finite else math.nan
    sizes = [_magnitude(arg, finite) for arg in expr.args]
    match expr.name:
        case "tanh" | "erf":
            size = math.nan if math.isnan(sizes[0]) else 1
        case "cast" | "rounded" | "neg" | "abs":
            size = sizes[0]
        case "select" | "maximum" | "minimum":
            size = float(np.max(sizes[-2:]))
        case "+" | "-" | "*" if all(map(math.isfinite, sizes)):
            size = math.prod(sizes) if expr.name == "*" else sum(sizes)
        case "/" if is_const(expr.args[1]) and 0 < sizes[1] < math.inf:
            size = sizes[0] / sizes[1]
        case _:
            size = math.nan
    return math.inf if size > most else size


def _require_swallowed(program: Program, block: Block, score: Expr, fill: Expr, finite: Sequence[str], has_kept: bool) -> None:
    size = _magnitude(score, finite)
    if not math.isfinite(size):
        raise Counterexample(
            f"where `{score}` is NaN or +inf under the mask, the selection gives {fill} and the addition does not. "
            "If it is finite, name the buffer that holds it in assume_finite."
        )
    # Twice the bound, as that was computed without rounding.
    worst = [const(side * min(2 * size, _greatest(dtype_of(fill))), dtype_of(fill)) for side in (1, -1)]
    if (other := next((one for one in worst if one + fill != fill), None)) is None:
        return
    if not has_kept:
        raise Counterexample(
            f"a masked score of {other} becomes {fill} by selection and {other + fill} by addition, so a row with no kept score "
            f'has another softmax. If each row has one, pass assume=["{NO_MASKED_ROW}"].'
        )
    name = block.target.buffer
    for reader in (one for one in find(program.body, Block) if name in touched(reads(one))):
        bare = rewrite(reader.value, lambda node: const(0, node.dtype) if node.name in ("exp", "exp2") else None, Op)
        if reader.reducer != "max" and name in touched(bare):
            raise ScheduleError(f"block {reader.name} reads the masked scores as they are, and not as a softmax does")
    if not program.is_temporary(name) or block.reducer:
        raise ScheduleError(f"{name} must be a temporary that holds the masked scores")
