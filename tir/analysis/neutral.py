"""Which iterations of a loop change nothing that outlives them."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tir.analysis.dataflow import is_private
from tir.analysis.definitions import downstream, opened
from tir.analysis.factors import Tests, base_of, is_finite, is_zero
from tir.analysis.fills import is_identity, writers
from tir.analysis.formula import Formula, conditions, holds, named, only
from tir.analysis.order import early_read
from tir.analysis.regions import Region, union
from tir.analysis.sites import Site, sites
from tir.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    Load,
    Op,
    Scalar,
    Var,
    cast,
    const,
    dtype_of,
    is_const,
    number,
    op,
    select,
)
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import For
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import substitute, touched, written

FINITE = "(finite)"  # a scalar that stands for any finite value, and for another at each use
MOST_TESTS = 6  # in one term, each of which doubles its cases


@dataclass(frozen=True)
class Neutrality:
    """`live` holds in the iterations that may change something whatever the data.

    Each other one changes nothing if each of `checks` holds at its start: a test, for the values of
    the variables in a region.
    """

    live: Tests
    checks: list[tuple[Expr, Region]]
    doubt: str  # an update that no fill makes neutral, if there is one


def neutrality(
    program: Program, loop: For, outer: list[str], together: list[str], finite: Collection[str]
) -> Neutrality:
    """By induction: if nothing that outlives the iteration has changed so far, the next update
    changes nothing either.

    The iterations of the outer loops named in `together` are all live or none.
    """
    state = {name for name in written(loop) if not is_private(program, name, loop.id)}
    changing = downstream(program, state) - (
        written(loop) - state
    )  # but for the iteration's own, these may be from any time
    live, running, doubt = [], [], ""
    checks: dict[Expr, list[Formula]] = {}

    @functools.cache
    def is_steady(load: Load) -> bool:
        if load.buffer in {*finite, *changing}:
            return False
        (writer,) = writers(program, load.buffer)
        return not early_read(program, writer.name, touched(writer.value) - state)

    def as_finite(load: Load) -> Expr | None:
        """A base is finite at whatever time it was computed."""
        found = writers(program, load.buffer) if program.is_temporary(load.buffer) else []
        is_base = (
            len(found) == 1
            and not found[0].reducer
            and load.dtype is dtype_of(found[0].value)
            and _is_base(found[0].value)
        )
        return Scalar(FINITE, load.dtype) if is_base else None

    for site in sites(program, loop.id):
        block = site.model.block
        if site.depth_of(loop.id) is None or block.target.buffer not in state:
            continue
        term = opened(program, block.value, is_steady, as_finite)
        executions = named(site.model.instances, site.model.vars, site.model.axis_vars)
        running.append(only(executions, outer))
        own = {name: Var(f"#{name}") for name in block.bindings}
        for where, case in _cases(substitute(term, own), executions, state, MOST_TESTS):
            folding = _Case(state, finite)
            case = rewrite(case, folding.folded, Op)
            if (tests := folding.tests(site, case, substitute(block.target, own))) is None:
                live.append(only(where, outer))
                doubt = (
                    f"block {block.name} has the term `{str(case).replace('#', '')}`"
                    if _has_fill(case)
                    else doubt
                )
            for test in tests or ():
                checks.setdefault(test, []).append(only(where, [*outer, *variables(test)]))
    rest = union(live)
    regions = {
        test: Region(union(parts).subtract(rest), sorted(variables(test)), outer)
        for test, parts in checks.items()
    }
    some, rest = (
        only(one, set(outer) - set(together)).coalesce() for one in (union(running), rest)
    )
    return Neutrality(
        conditions(rest, some), [pair for pair in regions.items() if not pair[1].is_empty()], doubt
    )


def _is_base(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name == "select" and expr == base_of(expr.args[1])


def _is_vague(expr: Expr) -> bool:
    return any(scalar.name == FINITE for scalar in find(expr, Scalar))


def _has_fill(expr: Expr) -> bool:
    return any(
        node.name in ("*", "+") and any(is_zero(arg) or _is_infinite(arg) for arg in node.args)
        for node in find(expr, Op)
    )


def _is_infinite(expr: Expr) -> bool:
    return is_const(expr) and math.isinf(number(expr))


def _cases(
    expr: Expr, where: Formula, state: set[str], most: int
) -> Iterator[tuple[Formula, Expr]]:
    """The expression with its selections made in each possible way, and where each way may be
    taken.
    """
    tests = (
        node.args[0]
        for node in find(expr, Op)
        if node.name == "select" and not touched(node.args[0]) & state
    )
    if (test := next(itertools.filterfalse(_is_vague, tests), None)) is None or not most:
        yield where, expr
        return
    for outcome in (TRUE, FALSE):
        if not (part := where.intersect(holds(test, outcome.value))).is_empty():

            def rule(node: Op, outcome: Expr = outcome) -> Expr | None:
                return (
                    select(outcome, *node.args[1:])
                    if node.name == "select" and node.args[0] == test
                    else None
                )

            yield from _cases(rewrite(expr, rule, Op), part, state, most - 1)


class _Case:
    """Folds a term whose selections have been made.

    Loads of `state` have the values that they had at the start.
    """

    def __init__(self, state: set[str], finite: Collection[str]) -> None:
        self.state, self.finite = state, finite
        self.needs: list[Expr] = []

    def tests(self, site: Site, term: Expr, target: Load) -> Tests | None:
        """What must hold at run time for an update with a folded term to be neutral, or None if
        that cannot be said.
        """
        block, term = site.model.block, cast(term, target.dtype)
        if (
            not is_const(term)
            or not block.reducer
            or not site.model.exact
            or touched(target.indices)
        ):
            return None
        if is_identity(block, term):
            return tuple(dict.fromkeys(self.needs))
        return (
            (*self.needs, op(">=" if block.reducer == "max" else "<=", target, term))
            if block.reducer in ("max", "min")
            else None
        )

    @recursive
    def is_finite(self, expr: Expr) -> bool:
        match expr:
            case Load(name, _, dtype):
                return name in self.finite or not dtype.is_float
            case Op("cast", (operand,), dtype) if (
                dtype.bytes > dtype_of(operand).bytes or dtype_of(operand).is_integer
            ):
                return not dtype.is_half and self.is_finite(operand)
            case Scalar(name):
                return name == FINITE
        return _is_base(expr) or (is_const(expr) and math.isfinite(number(expr)))

    def folded(self, node: Op) -> Expr | None:
        match node:
            case Op("*", (a, b), dtype) if (is_zero(a) and self.is_finite(b)) or (
                is_zero(b) and self.is_finite(a)
            ):
                return const(0, dtype)
            case Op("+" | "-", (a, b), dtype) if _is_infinite(a) and self.is_finite(b):
                return cast(a, dtype)
            case Op("+", (b, a), dtype) if _is_infinite(a) and self.is_finite(b):
                return cast(a, dtype)
            case Op("exp" | "exp2", (power,), dtype) if (
                touched(power) and touched(power) <= self.state
            ):
                if self.gap(power) is None and not _is_vague(power):
                    self.needs.append(op("==", node, 0))
                    return const(0, dtype)
            case Op("select", (test, Op("exp" | "exp2", (power,)), one)) if (
                is_const(one) and number(one) == 1
            ):
                if (extreme := self.gap(power)) is not None and test == is_finite(extreme):
                    return one  # nothing to repair
        return None

    @recursive
    def gap(self, power: Expr) -> Expr | None:
        """The running extreme, if an exponent is a multiple of that less its own base: 0, where
        that is finite.
        """
        match power:
            case Op("*", (inner, factor)) if is_const(factor) and self.is_finite(factor):
                return self.gap(inner)
            case Op("-", (value, base), dtype):
                extreme = value.args[0] if isinstance(value, Op) and value.name == "cast" else value
                if (
                    isinstance(extreme, Load)
                    and extreme.buffer in self.state
                    and base == cast(base_of(extreme), dtype)
                ):
                    return extreme
        return None
