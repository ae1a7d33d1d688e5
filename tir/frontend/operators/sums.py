"""Writes long sums of floats so that they do not drift, in whatever order their terms are added."""

import math
from dataclasses import dataclass, replace

from tir.analysis.contraction import Contraction, contraction_of
from tir.analysis.sums import LONG_PRODUCT, is_long_product, most_iterations
from tir.frontend.operators.nests import Extents, element_at, write_reduction, write_store
from tir.ir.arith import ceil_div, simplify
from tir.ir.dtypes import f32, f64
from tir.ir.expr import Expr, Load, Var
from tir.ir.stmt import Block, plain_axes
from tir.ir.tree import fresh, substitute
from tir.text.draft import Draft

# A chunk of this many terms is added one by one. Even if all are equal, a total in f32 is then off
# by about 1e-5 at most.
CHUNK = 1024


@dataclass(frozen=True)
class Sum:
    """`target = tir.sum(term for the summed loops)`, inside the outer loops."""

    target: Load
    term: Expr
    outer: Extents
    summed: Extents

    @property
    def loops(self) -> Extents:
        return {**self.outer, **self.summed}

    def as_block(self, name: str) -> Block:
        axes = plain_axes(list(self.loops))
        return Block(name, axes, self.target, self.term, "sum", tuple(self.summed))

    @property
    def contraction(self) -> Contraction | None:
        """The roles of the loops, if the term is a product whose results share their operands."""
        return contraction_of(self.as_block("sum"))

    def is_long(self, most_terms: float = CHUNK) -> bool:
        """Whether it may have more than `most_terms` terms.

        A contraction must be longer still, as arithmetic sets its pace and extra work would show.
        """
        if not self.target.dtype.is_float or most_iterations(self.summed.values()) <= most_terms:
            return False
        contraction = self.contraction
        return contraction is None or is_long_product(contraction, self.loops)


def write_long_sum(draft: Draft, whole: Sum) -> None:
    """Memory sets the pace of a plain sum, so it can afford to accumulate in f64.

    Contractions, and sums that are of f64 already, are first summed in chunks.
    """
    name = whole.target.buffer
    if whole.target.dtype is f64 or whole.contraction:
        whole = _write_chunks(draft, whole)
        name = f"{name}_total"
    has_fixed_length = math.isfinite(most_iterations(whole.summed.values()))
    if whole.target.dtype is not f64:
        _write_widened(draft, whole, name)
    elif has_fixed_length and whole.is_long():
        write_long_sum(draft, whole)
    else:
        _write_plainly(draft, whole, name)


def _write_plainly(draft: Draft, whole: Sum, name: str) -> None:
    write_reduction(draft, whole.target, "sum", whole.term, whole.outer, whole.summed, name)


def _write_widened(draft: Draft, whole: Sum, name: str) -> None:
    stem = whole.target.buffer
    buffer = draft.alloc(f"{stem}_wide", f64[tuple(whole.outer.values())])
    wide = buffer[element_at(whole.outer)]
    _write_plainly(draft, replace(whole, target=wide), name)
    write_store(draft, whole.target, wide, whole.outer, f"{stem}_store")


def _write_chunks(draft: Draft, whole: Sum) -> Sum:
    """Writes a partial sum for each chunk, and gives the sum of those, which is not yet written."""
    outside, cut, inside = _loop_to_cut(whole.summed)
    extent = whole.summed[cut]
    length = CHUNK // int(most_iterations(inside.values()))  # of a chunk, along the cut loop

    # Full chunks come in groups. A group of a contraction is so long that one whose symbolic depth
    # turns out to be ordinary has none, and runs as one plain sum.
    is_symbolic = not isinstance(extent, int)
    group = LONG_PRODUCT // CHUNK if is_symbolic and whole.contraction else 1
    full_chunks = simplify(extent // (length * group) * group)
    rest = simplify(extent % (length * group))
    # The rest of a symbolic extent has a partial sum even when it is empty.
    count = full_chunks + 1 if is_symbolic else ceil_div(extent, length)

    name = whole.target.buffer
    dtype = f32 if whole.target.dtype.is_half else whole.target.dtype
    parts = draft.alloc(f"{name}_parts", dtype[(*outside.values(), count, *whole.outer.values())])

    def part(chunk: Expr) -> Load:
        return parts[(*element_at(outside), chunk, *element_at(whole.outer))]

    def partial_sum(chunk: Expr, own_length: Expr, outer: Extents) -> Sum:
        term = simplify(substitute(whole.term, {cut: chunk * length + Var(cut)}))
        return Sum(part(chunk), term, outer, {cut: own_length, **inside})

    counter = fresh(f"{cut}_block", whole.loops)
    around_full = {**outside, counter: full_chunks, **whole.outer}
    _write_plainly(draft, partial_sum(Var(counter), length, around_full), name)
    if rest != 0:
        around_rest = {**outside, **whole.outer}
        _write_plainly(draft, partial_sum(full_chunks, rest, around_rest), f"{name}_rest")
    return replace(whole, term=part(Var(counter)), summed={**outside, counter: count})


def _loop_to_cut(summed: Extents) -> tuple[Extents, str, Extents]:
    """The loops outside the one that is cut into chunks, its variable, and the loops inside it.

    Those inside fit into a chunk. Those outside index the partial sums.
    """
    outside = dict(summed)
    inside: dict[str, Expr] = {}
    cut, extent = outside.popitem()
    while most_iterations([extent, *inside.values()]) <= CHUNK:
        inside = {cut: extent, **inside}
        cut, extent = outside.popitem()
    return outside, cut, inside
