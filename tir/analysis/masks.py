"""The lemma of masks: `x if keep else fill` is `x + (0 if keep else fill)`, as long as the fill
swallows every x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tir.analysis.bounds import unproved_accesses
from tir.analysis.definitions import opened, upstream
from tir.analysis.factors import is_zero
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.skipping import finite_arguments
from tir.ir.dtypes import DType
from tir.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Op,
    cast,
    const,
    dtype_of,
    is_const,
    negate,
    number,
    select,
)
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite
from tir.ir.tree import block_named, reads, swap, touched, written

NO_MASKED_ROW = "no_masked_row"
Mask = tuple[Expr, Expr, Expr]  # when a score is kept, the score, and the fill


@dataclass(frozen=True)
class MaskChange:
    block: str
    form: str  # that its masks get: "add" or "select"
    finite: tuple[str, ...]  # the buffers that the user says are
    has_kept_score: bool  # in each row, as the user says


def remasked(program: Program, change: MaskChange) -> tuple[Program, list[Mask]]:
    """The program with each of a block's masks in the other form, and those masks.

    The proof trusts this rewrite.
    """
    block, masks = block_named(program, change.block), []

    def rule(node: Op) -> Expr | None:
        if not node.dtype.is_float:
            return None
        if (
            mask := _as_selection(node) if change.form == "add" else _as_addition(program, node)
        ) is None:
            return None
        keep, score, fill = mask[0], cast(mask[1], node.dtype), mask[2]
        masks.append((keep, score, cast(fill, node.dtype)))
        return (
            score + select(keep, const(0, node.dtype), fill)
            if change.form == "add"
            else select(keep, score, fill)
        )

    return swap(program, block, replace(block, value=rewrite(block.value, rule, Op))), masks


def mask_fault(before: Program, after: Program, change: MaskChange) -> str | None:
    """None if the programs differ only in the form of one block's masks, and the lemma holds for
    each.
    """
    if not finite_arguments(before, change.finite) <= set(after.finite):
        return "the program would not say which arguments are assumed to be finite."
    expected, masks = remasked(before, change)
    for _, score, fill in masks:
        if fault := _swallowing_fault(
            before, block_named(before, change.block), score, fill, change
        ):
            return fault
    if any(unproved_accesses(one, change.block)[change.block] for one in (before, expected)):
        return f"the mask may decide whether block {change.block} reads out of bounds."
    return reordering_fault(expected, after, {})


def _is_fill(expr: Expr) -> bool:
    return is_const(expr) and number(expr) < 0


def _as_selection(node: Op) -> Mask | None:
    match node:
        case Op("select", (test, then, otherwise)) if is_const(then) != is_const(otherwise):
            found = (
                (test, then, otherwise) if is_const(otherwise) else (negate(test), otherwise, then)
            )
            return found if _is_fill(found[2]) else None
    return None


def _as_addition(program: Program, node: Op) -> Mask | None:
    """One operand is a function of a single test, such as `(1 - keep) * fill`."""
    for score, added in (node.args, node.args[::-1]) if node.name in ("+", "-") else ():
        added = opened(
            program,
            -cast(added, node.dtype) if node.name == "-" else added,
            lambda load: _is_of_inputs(program, load),
        )
        tests = (
            part for kind in (Op, Load) for part in find(added, kind) if dtype_of(part).kind == "b"
        )
        if (
            (test := next(tests, None)) is None
            or is_const(score)
            or (node.name == "-" and score is not node.args[0])
        ):
            continue
        values = [
            rewrite(
                added,
                lambda part, value=value: cast(value, dtype_of(test)) if part == test else None,
            )  # type: ignore[misc]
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


def _swallowing_fault(
    program: Program, block: Block, score: Expr, fill: Expr, change: MaskChange
) -> str | None:
    size = _magnitude(score, change.finite)
    if not math.isfinite(size):
        return (
            f"where `{score}` is NaN or +inf under the mask, the selection gives {fill} and the"
            " addition does not. If it is finite, name the buffer that holds it in assume_finite."
        )
    # Twice the bound, as that was computed without rounding.
    worst = [
        const(side * min(2 * size, _greatest(dtype_of(fill))), dtype_of(fill)) for side in (1, -1)
    ]
    if (other := next((one for one in worst if one + fill != fill), None)) is None:
        return None
    if not change.has_kept_score:
        return (
            f"a masked score of {other} becomes {fill} by selection and {other + fill} by addition,"
            " so a row with no kept score "
            f'has another softmax. If each row has one, pass assume=["{NO_MASKED_ROW}"].'
        )
    name = block.target.buffer
    for reader in (one for one in find(program.body, Block) if name in touched(reads(one))):
        bare = rewrite(
            reader.value,
            lambda node: const(0, node.dtype) if node.name in ("exp", "exp2") else None,
            Op,
        )
        if reader.reducer != "max" and name in touched(bare):
            return (
                f"block {reader.name} reads the masked scores as they are, and not as a softmax"
                " does."
            )
    if not program.is_temporary(name) or block.reducer:
        return f"{name} must be a temporary that holds the masked scores."
    return None
