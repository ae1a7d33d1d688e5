"""Turns a written reduction into blocks, so that no primitive meets a hidden accumulator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tir.errors import ProgramError
from tir.ir.arith import extreme, is_affine, simplify
from tir.ir.dtypes import DType, boolean, f32, i64
from tir.ir.expr import Expr, Load, Var, const, dtype_of, op
from tir.ir.operators import REDUCERS, identity
from tir.ir.stmt import For
from tir.ir.traversal import variables
from tir.ir.tree import bound_by, touched
from tir.text.draft import Draft, of_sizes

Opened = Iterator[tuple[Expr, Expr]]
# Opens the loops and guards of a reduction in a draft, and gives its term and that term's position
# among the others.
Terms = Callable[[Draft], AbstractContextManager[tuple[Expr, Expr]]]


def assign(draft: Draft, target: Load, reducer: str, terms: Terms, name: str | None) -> None:
    """`target = <reduction>`.

    The reduction's block takes the name, also where it needs a temporary.
    """
    is_plain = (
        not touched(target.indices)
        and target.buffer not in _probe(draft, terms)[1]
        and not target.dtype.is_half
    )
    if (
        is_plain
        and reducer in REDUCERS
        and (reducer not in ("any", "all") or target.dtype is boolean)
    ):
        _accumulate(draft, target, reducer, terms, name)
    else:
        name = name or target.buffer
        draft.add(
            f"{name}_store",
            target,
            evaluate(draft, target.buffer, reducer, terms, name, target.dtype),
        )


def evaluate(
    draft: Draft,
    stem: str,
    reducer: str,
    terms: Terms,
    name: str | None = None,
    dtype: DType | None = None,
) -> Load:
    """A reduction into a temporary of its own, which is written whatever the data."""
    term_type = _probe(draft, terms)[0].strong
    if reducer in ("argmax", "argmin"):
        return _position(draft, stem, reducer.removeprefix("arg"), terms, name, term_type)
    counts = term_type is boolean and reducer in ("sum", "prod")
    dtype = boolean if reducer in ("any", "all") else dtype or (i64 if counts else term_type)
    total = _per_iteration(draft, f"{stem}_{reducer}", f32 if dtype.is_half else dtype)
    with draft.whatever_the_data() as test:

        @contextmanager
        def guarded(inner: Draft) -> Opened:
            with inner.guarded(test), terms(inner) as found:
                yield found

        _accumulate(draft, total, reducer, guarded, name)
    return total


def _probe(draft: Draft, terms: Terms) -> tuple[DType, set[str]]:
    """The type of a reduction's term, and the buffers that the reduction reads."""
    with terms(trial := draft.trial()) as (term, _):
        read = touched((term, trial.guards[len(draft.guards) :], trial.loops[len(draft.loops) :]))
    return dtype_of(term), read | touched(trial.body)


def _accumulate(draft: Draft, target: Load, reducer: str, terms: Terms, name: str | None) -> None:
    depth, guards, conditional = len(draft.loops), len(draft.guards), bool(draft.data_guards())
    if conditional:  # an implicit init would not see a guard on data
        draft.add(
            f"{name or target.buffer}_init",
            target,
            const(identity(reducer, target.dtype), target.dtype),
        )
    with terms(draft) as (term, _):
        over = bound_by(tuple(draft.loops[depth:]))
        draft.add(
            name,
            target,
            term,
            reducer if over or conditional else None,
            [] if conditional else over,
            guards,
        )


def _per_iteration(draft: Draft, name: str, dtype: DType) -> Load:
    """A temporary with an element for each iteration of the open loops, so that it ties no loop's
    order down.
    """
    indices, shape = [], []
    loops = [
        loop for loop in draft.loops if isinstance(loop, For) and loop.var not in draft.pieces()
    ]
    for depth, loop in enumerate(loops):
        extent: Expr | None = loop.extent
        for outer in reversed(loops[:depth]):
            extent = (
                None
                if extent is None
                else extreme(extent, outer.var, outer.start, outer.stop, greatest=True)
            )
        if extent is not None and of_sizes(extent) and is_affine(loop.start):
            indices.append(simplify(Var(loop.var) - loop.start))
            shape.append(max(extent, 0) if isinstance(extent, int) else extent)
    return draft.scratch(name, dtype[tuple(shape)])[tuple(indices)]


def _position(
    draft: Draft, stem: str, reducer: str, terms: Terms, name: str | None, dtype: DType
) -> Load:
    """argmax is the least position of a term that equals the maximum or is NaN: two reductions,
    both free to reorder.
    """
    kept: list[Load] = []

    @contextmanager
    def stored(inner: Draft) -> Opened:
        """Evaluated twice, a term might round in two ways."""
        with terms(inner) as (term, position):
            own = [loop for loop in inner.loops[len(outer) :] if isinstance(loop, For)]
            if any(variables(loop.extent) & {one.var for one in own} for loop in own):
                raise ProgramError(
                    f"arg{reducer} numbers its terms row by row, so its rows must be of one length;"
                    " use an `if`"
                )
            if dtype.is_float and not isinstance(term, Load):
                kept[:] = [_per_iteration(inner, f"{stem}_terms", dtype)]
                if not variables(kept[0]) >= set(bound_by(tuple(inner.loops[len(outer) :]))):
                    raise ProgramError(
                        f"arg{reducer} over a range that is computed from data needs its terms in a"
                        " buffer"
                    )
                inner.add(None, kept[0], term)
            yield kept[0] if kept else term, position

    outer = list(draft.loops)
    best = evaluate(draft, stem, reducer, stored)

    @contextmanager
    def matches(inner: Draft) -> Opened:
        with terms(inner) as (term, position):
            term = kept[0] if kept else term
            with inner.guarded(
                op("or", op("==", term, best), op("!=", term, term))
                if dtype.is_float
                else op("==", term, best)
            ):
                yield position, position

    return evaluate(draft, f"{stem}_arg", "min", matches, name, i64)
