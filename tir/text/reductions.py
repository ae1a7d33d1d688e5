"""Turns a written reduction into blocks, so that no primitive meets a hidden accumulator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from tir.errors import ProgramError
from tir.ir.arith import interval, is_affine, row_major, simplify
from tir.ir.dtypes import DType, boolean, f32, i64, index, u64
from tir.ir.expr import Expr, Load, Operand, Var, as_expr, cast, const, dtype_of, op
from tir.ir.operators import REDUCERS, identity
from tir.ir.stmt import For
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, bound_by, hull, touched
from tir.text.draft import Draft, of_sizes


class Term(NamedTuple):
    value: Expr
    position: Expr  # among the reduction's terms, counted row by row


# Opens the loops and guards of a reduction in the draft, and gives the term that stands in them.
# It is called more than once: the form of a reduction depends on its term, which is read first.
Terms = Callable[[], AbstractContextManager[Term]]


def grid_terms(
    draft: Draft, extents: Mapping[str, Operand], term: Callable[[dict[str, Var]], Expr]
) -> Terms:
    """The terms of a reduction over loops from 0. `term` is given their variables, by name."""

    @contextmanager
    def terms() -> Iterator[Term]:
        with draft.grid(extents) as loops:
            yield Term(term(loops), row_major(loops.values(), map(as_expr, extents.values())))

    return terms


def assign(draft: Draft, target: Load, reducer: str, terms: Terms, name: str | None) -> None:
    """Adds `target = <reduction>`.

    The reduction's block takes the name, also where it needs a temporary.
    """
    if _can_accumulate_in(draft, target, reducer, terms):
        _accumulate(draft, target, reducer, terms, name)
    else:
        name = name or target.buffer
        total = evaluate(draft, target.buffer, reducer, terms, name, target.dtype)
        draft.add(f"{name}_store", target, total)


def _can_accumulate_in(draft: Draft, target: Load, reducer: str, terms: Terms) -> bool:
    if touched(target.indices):
        return False
    probe = _probe(draft, terms)
    if target.buffer in probe.reads or target.dtype.is_half:
        return False
    if probe.is_wide and reducer in ("max", "min"):
        return False
    if reducer in ("any", "all"):
        return target.dtype is boolean
    return reducer in REDUCERS


def evaluate(
    draft: Draft,
    stem: str,
    reducer: str,
    terms: Terms,
    name: str | None = None,
    dtype: DType | None = None,
) -> Expr:
    """Adds a reduction into a temporary of its own, and gives the element that holds the result.

    Guards on data select only its terms, so that element is always written.
    """
    probe = _probe(draft, terms)
    term_type = probe.dtype.strong
    if reducer in ("argmax", "argmin"):
        return _position_of_best(draft, stem, reducer.removeprefix("arg"), terms, name, term_type)
    if probe.is_wide and reducer in ("max", "min"):
        return _best_in_halves(draft, stem, reducer, terms, name)
    accumulator = _accumulator_type(reducer, term_type, dtype)
    total = _element_per_iteration(draft, f"{stem}_{reducer}", accumulator)
    with draft.without_data_guards() as test:

        @contextmanager
        def guarded_terms() -> Iterator[Term]:
            with draft.guarded(test), terms() as term:
                yield term

        _accumulate(draft, total, reducer, guarded_terms, name)
    return total


def _accumulator_type(reducer: str, term_type: DType, wanted: DType | None) -> DType:
    if reducer in ("any", "all"):
        return boolean
    is_count = term_type is boolean and reducer in ("sum", "prod")
    dtype = wanted or (i64 if is_count else term_type)
    return f32 if dtype.is_half else dtype


class _Probe(NamedTuple):
    dtype: DType  # of the term
    reads: set[str]  # the buffers that the term, its guards and its loops use
    is_wide: bool  # whether the term is a u64 on one path and negative on another


def _probe(draft: Draft, terms: Terms) -> _Probe:
    """Reads a reduction without adding it."""
    outer_loops, outer_guards = len(draft.loops), len(draft.guards)
    with draft.trial() as added:
        with terms() as term:
            reads = touched((term.value, draft.guards[outer_guards:], draft.loops[outer_loops:]))
        dtype, has_u64 = dtype_of(term.value), u64 in map(dtype_of, find(term.value, Load))
        is_wide = dtype is index and has_u64 and interval(term.value)[1] >= 2**63
        return _Probe(dtype, reads | touched(added), is_wide)


def _best_in_halves(draft: Draft, stem: str, reducer: str, terms: Terms, name: str | None) -> Expr:
    """No type holds all the terms, so it finds the best upper half, and then the best lower one."""

    @contextmanager
    def upper_halves() -> Iterator[Term]:
        with terms() as term:
            yield Term(cast(term.value // 2**32, i64), term.position)

    upper = cast(evaluate(draft, f"{stem}_upper", reducer, upper_halves), index)

    @contextmanager
    def lower_halves() -> Iterator[Term]:
        with terms() as term, draft.guarded(op("==", term.value // 2**32, upper)):
            yield Term(cast(term.value % 2**32, i64), term.position)

    return upper * 2**32 + cast(evaluate(draft, stem, reducer, lower_halves, name), index)


def _accumulate(draft: Draft, target: Load, reducer: str, terms: Terms, name: str | None) -> None:
    outer_loops, outer_guards = len(draft.loops), len(draft.guards)
    # An implicit init would run whatever the data, so under a guard on data it is a block.
    has_own_init = bool(draft.data_guards())
    if has_own_init:
        start = const(identity(reducer, target.dtype), target.dtype)
        draft.add(f"{name or target.buffer}_init", target, start)
    with terms() as term:
        over = bound_by(draft.loops[outer_loops:])
        if has_own_init:
            draft.add(name, target, term.value, reducer, (), outer_guards)
        else:
            draft.add(name, target, term.value, reducer if over else None, over, outer_guards)


def _element_per_iteration(draft: Draft, name: str, dtype: DType) -> Load:
    """This iteration's element of a new temporary, which so ties down the order of no open loop.

    A loop whose extent has no bound in the sizes gets no dimension.
    """
    pieces = draft.pieces()
    loops = [loop for loop in draft.loops if isinstance(loop, For) and loop.var not in pieces]
    indices, shape = [], []
    for depth, loop in enumerate(loops):
        extent = hull(loop.extent, loops[:depth], greatest=True)
        if extent is not None and of_sizes(extent) and is_affine(loop.start):
            indices.append(simplify(Var(loop.var) - loop.start))
            shape.append(max(extent, 0) if isinstance(extent, int) else extent)
    return draft.scratch(name, dtype[tuple(shape)])[tuple(indices)]


def _position_of_best(
    draft: Draft, stem: str, reducer: str, terms: Terms, name: str | None, dtype: DType
) -> Expr:
    """Adds an argmax or an argmin as two reductions, which are both free to reorder.

    One finds the best term, and the other the least position of a term that equals it or is NaN.
    """
    outer_loops = len(draft.loops)
    stored_term: Load | None = None

    @contextmanager
    def stored_terms() -> Iterator[Term]:
        nonlocal stored_term
        with terms() as term:
            own_loops = draft.loops[outer_loops:]
            _check_rows_are_equal(own_loops, reducer)
            if dtype.is_float and not isinstance(term.value, Load):
                # Computed in both reductions, it might be rounded in two ways.
                stored_term = _element_per_iteration(draft, f"{stem}_terms", dtype)
                if not variables(stored_term) >= set(bound_by(own_loops)):
                    raise ProgramError(
                        f"arg{reducer} over a range that is computed from data needs its terms in a"
                        " buffer"
                    )
                draft.add(None, stored_term, term.value)
            yield term if stored_term is None else Term(stored_term, term.position)

    best = evaluate(draft, stem, reducer, stored_terms)

    @contextmanager
    def best_positions() -> Iterator[Term]:
        with terms() as term:
            value = term.value if stored_term is None else stored_term
            is_best = op("==", value, best)
            if dtype.is_float:
                is_best = op("or", is_best, op("!=", value, value))
            with draft.guarded(is_best):
                yield Term(term.position, term.position)

    return evaluate(draft, f"{stem}_arg", "min", best_positions, name, i64)


def _check_rows_are_equal(path: Path, reducer: str) -> None:
    loops = [loop for loop in path if isinstance(loop, For)]
    own_vars = {loop.var for loop in loops}
    if any(variables(loop.extent) & own_vars for loop in loops):
        raise ProgramError(
            f"arg{reducer} numbers its terms row by row, so its rows must be of one length; use an"
            " `if`"
        )
