"""Which iterations of a loop change nothing that outlives them."""

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tir.analysis.dataflow import is_private
from tir.analysis.definitions import downstream, opened
from tir.analysis.factors import Tests, base_of, is_finite
from tir.analysis.fills import writers
from tir.analysis.folding import is_identity, is_number, is_zero, selection_tests, with_outcome
from tir.analysis.formula import Formula, coalesced, conditions, holds, named, only
from tir.analysis.order import early_read
from tir.analysis.regions import Region, union
from tir.analysis.sites import Site, sites
from tir.ir.arith import is_affine
from tir.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Op,
    Scalar,
    Var,
    all_of,
    cast,
    const,
    dtype_of,
    is_const,
    negate,
    number,
    op,
)
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import For
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import substitute, touched, written

FINITE = "(finite)"  # a scalar that stands for any finite value, and for another at each use
MOST_TESTS = 6  # selections of one term that are split on; each doubles its cases


@dataclass(frozen=True)
class Neutrality:
    """Which iterations of a loop can be skipped."""

    # Hold in the iterations that must run, whatever the data.
    live: Tests
    # Any other iteration changes nothing if, at its start, each test holds all over its region.
    checks: list[tuple[Expr, Region]]
    # For a refusal's text: a term that has a mask's fill in it, but is not neutral. It may be "".
    doubt: str


def neutrality(
    program: Program,
    loop: For,
    outer: list[str],
    together: list[str],
    finite: Collection[str],
    by_data: bool,
) -> Neutrality:
    """Finds the iterations in which every update of the loop's state is neutral.

    The state is the buffers that the loop writes and that outlive an iteration. The argument is by
    induction: if no state has changed so far in an iteration, the next update changes none either.
    `outer` has the variables that name an iteration. Those in `together` are all live or none.
    With `by_data`, a case that data chooses gets a check that it is not chosen.
    """
    state = {name for name in written(loop) if not is_private(program, name, loop.id)}
    terms = _Terms(program, loop, state, finite)
    running: list[Formula] = []
    live: list[Formula] = []
    checked: dict[Expr, list[Formula]] = {}
    doubt = ""
    for site in sites(program, loop.id):
        model, block = site.model, site.model.block
        if site.depth_of(loop.id) is None or block.target.buffer not in state:
            continue
        executions = named(model.instances, model.vars, model.axis_vars)
        running.append(only(executions, outer))
        axis_vars = dict(zip(block.bindings, map(Var, model.axis_vars), strict=True))
        term = substitute(terms.opened(block.value), axis_vars)
        target = substitute(block.target, axis_vars)
        for where, chosen, case in _cases(term, executions, state, MOST_TESTS):
            folding = _Folding(state, finite)
            folded = rewrite(case, folding.rule, Op)
            tests = folding.tests(site, folded, target)
            if tests is None and by_data and model.exact and not block.when:
                if chosen and all(_is_known_at_start(test, loop) for test in chosen):
                    tests = (negate(all_of(chosen)),)
            if tests is None:
                live.append(only(where, outer))
                if _has_fill(folded):
                    doubt = f"block {block.name} has the term `{str(folded).replace('#', '')}`"
                continue
            for test in tests:
                checked.setdefault(test, []).append(only(where, [*outer, *variables(test)]))

    all_live = union(live)
    checks = []
    for test, parts in checked.items():
        region = Region(union(parts).subtract(all_live), sorted(variables(test)), outer)
        if not region.is_empty():
            checks.append((test, region))
    deciding = set(outer) - set(together)
    any_running = coalesced(only(union(running), deciding))
    any_live = coalesced(only(all_live, deciding))
    return Neutrality(conditions(any_live, any_running), checks, doubt)


class _Terms:
    """Writes the terms of a loop's updates in its state and its inputs, as far as is sound."""

    def __init__(
        self, program: Program, loop: For, state: set[str], finite: Collection[str]
    ) -> None:
        self.program, self.state = program, state
        # A temporary that is computed from the state may hold a stale value, unless this iteration
        # wrote it. So its definition cannot stand in for it.
        private = written(loop) - state
        self.left_closed = {*finite, *(downstream(program, state) - private)}
        self.is_steady = functools.cache(self._is_steady)

    def opened(self, term: Expr) -> Expr:
        return opened(self.program, term, self.is_steady, self._as_finite)

    def _is_steady(self, load: Load) -> bool:
        """Whether a temporary still equals its definition where the loop reads it."""
        if load.buffer in self.left_closed:
            return False
        (writer,) = writers(self.program, load.buffer)
        return not early_read(self.program, writer.name, touched(writer.value) - self.state)

    def _as_finite(self, load: Load) -> Expr | None:
        """A temporary that holds `base_of(x)` is finite, whatever x was when it was stored."""
        if not self.program.is_temporary(load.buffer):
            return None
        match writers(self.program, load.buffer):
            case [writer] if not writer.reducer and load.dtype is dtype_of(writer.value):
                return Scalar(FINITE, load.dtype) if _is_base(writer.value) else None
        return None


def _is_base(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "select" and expr == base_of(expr.args[1])


def _is_vague(expr: Expr) -> bool:
    """Whether an expression has a part of which nothing is known but that it is finite."""
    return any(scalar.name == FINITE for scalar in find(expr, Scalar))


def _has_fill(expr: Expr) -> bool:
    operands = [arg for node in find(expr, Op) if node.name in ("*", "+") for arg in node.args]
    return any(is_zero(operand) or _is_infinite(operand) for operand in operands)


def _is_infinite(expr: Expr) -> bool:
    return is_const(expr) and math.isinf(number(expr))


def _cases(
    expr: Expr, where: Formula, state: set[str], most_tests: int
) -> Iterator[tuple[Formula, list[Expr], Expr]]:
    """Each way of making an expression's selections.

    It gives where that way may be taken, the tests of data that then hold, and the result.
    """
    tests = [
        test for test in selection_tests(expr) if not touched(test) & state and not _is_vague(test)
    ]
    if not tests or not most_tests:
        yield where, [], expr
        return
    for outcome in (TRUE, FALSE):
        part = where.intersect(holds(tests[0], outcome.value))
        if part.is_empty():
            continue
        own = [] if is_affine(tests[0]) else [tests[0] if outcome.value else op("not", tests[0])]
        made = with_outcome(expr, tests[0], outcome)
        for inner, chosen, case in _cases(made, part, state, most_tests - 1):
            yield inner, own + chosen, case


def _is_known_at_start(test: Expr, loop: For) -> bool:
    """Whether a test can be made before an iteration, with no fault and with the same outcome."""
    floats = [node for node in find(test, Op) if node.dtype.is_float]
    is_exact = all(node.name in ("select", "cast") for node in floats)
    is_direct = not touched([load.indices for load in find(test, Load)])
    return is_exact and is_direct and not touched(test) & written(loop)


class _Folding:
    """Folds a term whose selections have been made.

    Loads of `state` have the values that they had at the start of the iteration.
    """

    def __init__(self, state: set[str], finite: Collection[str]) -> None:
        self.state, self.finite = state, finite
        self.assumed: list[Expr] = []  # what the folding so far relies on, to be tested at run time

    def rule(self, node: Op) -> Expr | None:
        match node:
            case Op("*", (a, b), dtype):
                if (is_zero(a) and self._is_finite(b)) or (is_zero(b) and self._is_finite(a)):
                    return const(0, dtype)
            case Op("+" | "-", (a, b), dtype) if _is_infinite(a) and self._is_finite(b):
                return cast(a, dtype)
            case Op("+", (a, b), dtype) if _is_infinite(b) and self._is_finite(a):
                return cast(b, dtype)
            case Op("exp" | "exp2", (power,), dtype):
                # The weight of a finite fill, which is 0 if the running maximum is far above it.
                reads_only_state = touched(power) and touched(power) <= self.state
                if reads_only_state and self._extreme_in(power) is None and not _is_vague(power):
                    self.assumed.append(op("==", node, 0))
                    return const(0, dtype)
            case Op("select", (test, Op("exp" | "exp2", (power,)), one)) if is_number(one, 1):
                # A `repair_of`, which is 1 when the extreme has not changed.
                extreme = self._extreme_in(power)
                if extreme is not None and test == is_finite(extreme):
                    return one
        return None

    def tests(self, site: Site, term: Expr, target: Load) -> Tests | None:
        """What must hold at run time for an update with a folded term to be neutral.

        None if no such tests are known.
        """
        block, term = site.model.block, cast(term, target.dtype)
        if not is_const(term) or not block.reducer:
            return None
        if not site.model.exact or touched(target.indices):
            return None
        if is_identity(block, term):
            return tuple(dict.fromkeys(self.assumed))
        if block.reducer == "max":
            return (*self.assumed, op(">=", target, term))
        if block.reducer == "min":
            return (*self.assumed, op("<=", target, term))
        return None

    @recursive
    def _is_finite(self, expr: Expr) -> bool:
        match expr:
            case Load(name, _, dtype):
                return name in self.finite or not dtype.is_float
            case Scalar(name):
                return name == FINITE
            case Op("cast", (operand,), dtype):
                source = dtype_of(operand)
                is_widening = dtype.bytes > source.bytes or source.is_integer
                return is_widening and not dtype.is_half and self._is_finite(operand)
        return _is_base(expr) or (is_const(expr) and math.isfinite(number(expr)))

    @recursive
    def _extreme_in(self, power: Expr) -> Expr | None:
        """The running extreme `x`, if an exponent is a multiple of `x - base_of(x)`.

        Such an exponent is 0 wherever x is finite.
        """
        match power:
            case Op("*", (inner, factor)) if is_const(factor) and self._is_finite(factor):
                return self._extreme_in(inner)
            case Op("-", (Op("cast", (Load() as extreme,)) | (Load() as extreme), base), dtype):
                if extreme.buffer in self.state and base == cast(base_of(extreme), dtype):
                    return extreme
        return None
