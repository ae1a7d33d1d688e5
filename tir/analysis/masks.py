"""The lemma of masks.

`x if keep else fill` equals `x + (0 if keep else fill)`, as long as the fill swallows every x: that
is, `x + fill` rounds to `fill`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tir.analysis.bounds import unproved_accesses
from tir.analysis.definitions import opened, upstream
from tir.analysis.folding import is_zero
from tir.analysis.rearrangement import reordering_fault
from tir.analysis.skipping import unrecorded_finite_fault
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


class Mask(NamedTuple):
    """`score if keep else fill`, in either form."""

    keep: Expr
    score: Expr
    fill: Expr


@dataclass(frozen=True)
class MaskChange:
    block: str
    form: str  # what its masks become: "add" or "select"
    finite: tuple[str, ...]  # the buffers that the user says hold no inf and no NaN
    has_kept_score: bool  # whether the user says that no row is masked altogether


def remasked(program: Program, change: MaskChange) -> tuple[Program, list[Mask]]:
    """The program with each of a block's masks in the other form, and those masks.

    The proof trusts this rewrite.
    """
    block = block_named(program, change.block)
    masks = []

    def rule(node: Op) -> Expr | None:
        if not node.dtype.is_float:
            return None
        mask = _as_selection(node) if change.form == "add" else _as_addition(program, node)
        if mask is None:
            return None
        score = cast(mask.score, node.dtype)
        masks.append(Mask(mask.keep, score, cast(mask.fill, node.dtype)))
        if change.form == "add":
            return score + select(mask.keep, const(0, node.dtype), mask.fill)
        return select(mask.keep, score, mask.fill)

    changed = replace(block, value=rewrite(block.value, rule, Op))
    return swap(program, block, changed), masks


def mask_fault(before: Program, after: Program, change: MaskChange) -> str | None:
    """None if the programs differ only in the form of one block's masks, and the lemma holds."""
    if fault := unrecorded_finite_fault(before, after, change.finite):
        return fault
    expected, masks = remasked(before, change)
    for mask in masks:
        if fault := _swallowing_fault(before, mask, change):
            return fault
    for program in (before, expected):
        if unproved_accesses(program, change.block)[change.block]:
            return f"the mask may decide whether block {change.block} reads out of bounds."
    return reordering_fault(expected, after, {})


def _is_fill(expr: Expr) -> bool:
    return is_const(expr) and number(expr) < 0


def _as_selection(node: Op) -> Mask | None:
    match node:
        case Op("select", (test, score, fill)) if _is_fill(fill) and not is_const(score):
            return Mask(test, score, fill)
        case Op("select", (test, fill, score)) if _is_fill(fill) and not is_const(score):
            return Mask(negate(test), score, fill)
    return None


def _as_addition(program: Program, node: Op) -> Mask | None:
    """A sum or a difference in which one operand is a function of a single test.

    An example is `score + (1 - keep) * fill`.
    """
    match node:
        case Op("+", (first, second)):
            readings = [(first, second), (second, first)]
        case Op("-", (first, second)):
            readings = [(first, -cast(second, node.dtype))]
        case _:
            return None
    for score, addend in readings:
        addend = opened(program, addend, lambda load: _is_of_inputs(program, load))
        parts: list[Expr] = [*find(addend, Op), *find(addend, Load)]
        test = next((part for part in parts if dtype_of(part).kind == "b"), None)
        if test is None or is_const(score):
            continue
        if_true, if_false = _assuming(addend, test, TRUE), _assuming(addend, test, FALSE)
        if is_zero(if_true) and _is_fill(if_false):
            return Mask(test, score, cast(if_false, node.dtype))
        if is_zero(if_false) and _is_fill(if_true):
            return Mask(negate(test), score, cast(if_true, node.dtype))
    return None


def _assuming(expr: Expr, test: Expr, outcome: Expr) -> Expr:
    """An expression with TRUE or FALSE in the place of a test, wherever that stands."""
    value = cast(outcome, dtype_of(test))
    return rewrite(expr, lambda part: value if part == test else None)


def _is_of_inputs(program: Program, load: Load) -> bool:
    """Whether a temporary is computed from buffers that nothing writes.

    Its definition then has the same value at any time.
    """
    sources = upstream(program, {load.buffer}) - {load.buffer}
    return not sources & written(program.body)


def _greatest(dtype: DType) -> float:
    """The greatest magnitude of a finite value."""
    if dtype.is_float:
        return float(np.nextafter(dtype.dtype.type(math.inf), dtype.dtype.type(0)))
    return float(max(map(abs, dtype.limits)))


@recursive
def _magnitude(expr: Expr, finite: Sequence[str]) -> float:
    """A bound on the absolute value. It is inf if the value may overflow, and NaN if unknown."""
    if is_const(expr):
        return abs(float(number(expr)))
    greatest = _greatest(dtype_of(expr))
    if not dtype_of(expr).is_float or (isinstance(expr, Load) and expr.buffer in finite):
        return greatest
    if not isinstance(expr, Op):
        return math.nan
    bounds = [_magnitude(arg, finite) for arg in expr.args]
    match expr.name:
        case "tanh" | "erf" | "sigmoid":
            bound = math.nan if math.isnan(bounds[0]) else 1
        case "cast" | "rounded" | "neg" | "abs":
            bound = bounds[0]
        case "select" | "maximum" | "minimum":
            bound = float(np.max(bounds[-2:]))  # unlike Python's max, it keeps a NaN
        case "+" | "-" if all(map(math.isfinite, bounds)):
            bound = sum(bounds)
        case "*" if all(map(math.isfinite, bounds)):
            bound = math.prod(bounds)
        case "/" if is_const(expr.args[1]) and 0 < bounds[1] < math.inf:
            bound = bounds[0] / bounds[1]
        case _:
            bound = math.nan
    return math.inf if bound > greatest else bound


def _swallowing_fault(program: Program, mask: Mask, change: MaskChange) -> str | None:
    _, score, fill = mask
    bound = _magnitude(score, change.finite)
    if not math.isfinite(bound):
        return (
            f"where `{score}` is NaN or +inf under the mask, the selection gives {fill} and the"
            " addition does not. If it is finite, name the buffer that holds it in assume_finite."
        )
    dtype = dtype_of(fill)
    largest = min(2 * bound, _greatest(dtype))  # doubled, as the bound ignores rounding
    worst_scores = const(largest, dtype), const(-largest, dtype)
    unswallowed = next((worst for worst in worst_scores if worst + fill != fill), None)
    if unswallowed is None:
        return None
    if not change.has_kept_score:
        return (
            f"a masked score of {unswallowed} becomes {fill} by selection and {unswallowed + fill}"
            " by addition, so a row with no kept score has another softmax. If each row has one,"
            f' pass assume=["{NO_MASKED_ROW}"].'
        )
    return _softmax_fault(program, block_named(program, change.block))


def _softmax_fault(program: Program, block: Block) -> str | None:
    """Masked scores may differ only if nothing but a maximum and exponentials reads them."""

    def without_exponential(node: Op) -> Expr | None:
        return const(0, node.dtype) if node.name in ("exp", "exp2") else None

    scores = block.target.buffer
    for reader in find(program.body, Block):
        if reader.reducer == "max" or scores not in touched(reads(reader)):
            continue
        if scores in touched(rewrite(reader.value, without_exponential, Op)):
            return (
                f"block {reader.name} reads the masked scores as they are, and not as a softmax"
                " does."
            )
    if not program.is_temporary(scores) or block.reducer:
        return f"{scores} must be a temporary that holds the masked scores."
    return None
