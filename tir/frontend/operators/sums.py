"""Writes the front ends' long sums of floats so that they do not drift, in whatever order a
schedule adds their terms.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from tir.analysis.contraction import Contraction, contraction_of
from tir.analysis.sums import LONG_PRODUCT, is_long_product, most_iterations
from tir.ir.arith import ceil_div, simplify
from tir.ir.dtypes import f32, f64
from tir.ir.expr import Expr, Load, Var
from tir.ir.stmt import Block, plain_axes
from tir.ir.tree import fresh, substitute
from tir.text import reductions
from tir.text.draft import Draft

Extents = Mapping[str, Expr]  # of loops, by their variables, outermost first
# terms that are added one by one; even if all are equal, f32 is then off by about 1e-5 at most
BLOCK = 1024


@dataclass(frozen=True)
class Sum:
    """`target = tir.sum(term for the summed loops)`, inside the outer loops."""

    target: Load
    term: Expr
    outer: Extents
    summed: Extents

    @property
    def roles(self) -> Contraction | None:
        """Those of the loops, if it is a product whose results share their operands."""
        axes = plain_axes([*self.outer, *self.summed])
        return contraction_of(Block("sum", axes, self.target, self.term, "sum", tuple(self.summed)))

    def is_long(self, most: float = BLOCK) -> bool:
        """Whether it may have more terms than `most`.

        Products have a higher bar, as they are bound by their arithmetic.
        """
        if not self.target.dtype.is_float or most_iterations(self.summed.values()) <= most:
            return False
        roles = self.roles
        return roles is None or is_long_product(roles, {**self.outer, **self.summed})


def write_long_sum(draft: Draft, whole: Sum) -> None:
    """Memory sets the pace of a plain sum, so it can afford to accumulate in f64. Products and sums
    of f64 go in blocks.
    """
    name = whole.target.buffer
    if whole.target.dtype is f64 or whole.roles:
        whole, name = _write_blocks(draft, whole), f"{name}_total"
    is_fixed = math.isfinite(most_iterations(whole.summed.values()))
    if whole.target.dtype is not f64:
        _write_widened(draft, whole, name)
    elif is_fixed and whole.is_long():
        write_long_sum(draft, whole)
    else:
        _write_plainly(draft, whole, name)


def _write_widened(draft: Draft, whole: Sum, name: str) -> None:
    wide = draft.alloc(f"{whole.target.buffer}_wide", f64[tuple(whole.outer.values())])[
        tuple(map(Var, whole.outer))
    ]
    _write_plainly(draft, replace(whole, target=wide), name)
    with loops(draft, whole.outer) as at:
        draft.add(f"{whole.target.buffer}_store", *substitute((whole.target, wide), at))


def _write_blocks(draft: Draft, whole: Sum) -> Sum:
    """Writes a partial sum for each block of terms, and gives the sum of those, which is still to
    be written.

    One summed loop is cut. Those inside it fit into a block, and those outside it index the partial
    sums.
    """
    outside, inside = dict(whole.summed), dict[str, Expr]()
    cut, extent = outside.popitem()
    while most_iterations([extent, *inside.values()]) <= BLOCK:
        inside = {cut: extent, **inside}
        cut, extent = outside.popitem()
    size = BLOCK // int(most_iterations(inside.values()))
    # A product whose depth turns out not to be long has no full blocks, and runs as it would have.
    together = LONG_PRODUCT // BLOCK if whole.roles and not isinstance(extent, int) else 1
    full, rest = (
        simplify(extent // (size * together) * together),
        simplify(extent % (size * together)),
    )
    count = (
        ceil_div(extent, size) if isinstance(extent, int) else full + 1
    )  # the rest of a symbolic extent may be empty

    name, number = whole.target.buffer, fresh(f"{cut}_block", {*whole.outer, *whole.summed})
    dtype = f32 if whole.target.dtype.is_half else whole.target.dtype
    parts = draft.alloc(f"{name}_parts", dtype[(*outside.values(), count, *whole.outer.values())])

    def part(block: Expr) -> Load:
        return parts[(*map(Var, outside), block, *map(Var, whole.outer))]

    def term(block: Expr) -> Expr:
        return simplify(substitute(whole.term, {cut: block * size + Var(cut)}))

    around = {**outside, number: full, **whole.outer}
    _write_plainly(
        draft, Sum(part(Var(number)), term(Var(number)), around, {cut: size, **inside}), name
    )
    if rest != 0:
        _write_plainly(
            draft,
            Sum(part(full), term(full), {**outside, **whole.outer}, {cut: rest, **inside}),
            f"{name}_rest",
        )
    return replace(whole, term=part(Var(number)), summed={**outside, number: count})


def _write_plainly(draft: Draft, whole: Sum, name: str) -> None:
    with loops(draft, whole.outer) as outer:

        @contextmanager
        def terms(inner: Draft) -> reductions.Opened:
            with loops(inner, whole.summed) as own:
                yield substitute(whole.term, outer | own), 0

        reductions.assign(draft, substitute(whole.target, outer), "sum", terms, name)


@contextmanager
def loops(draft: Draft, extents: Extents) -> Iterator[dict[str, Var]]:
    """Opens the loops, and gives their variables, which the draft may have renamed."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(draft.loop(name, 0, extent))
            for name, extent in extents.items()
        }
