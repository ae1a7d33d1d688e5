"""The bridge between expressions and isl.

A formula is an isl set whose variables are all named parameters, so formulas combine without any
bookkeeping of positions. `relation` and `named` move chosen variables into tuples and back.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import islpy

from tir.analysis.polynomial import multiplied_out
from tir.ir.arith import Linear, at_least_zero, is_affine, linear, sides, simplify, slack
from tir.ir.dtypes import index
from tir.ir.expr import (
    Const,
    Expr,
    Op,
    Var,
    all_of,
    any_of,
    as_expr,
    conjuncts,
    dtype_of,
    negate,
    op,
    select,
)
from tir.ir.stack import recursive

isl: Any = islpy  # its stubs lack the methods that it adds at import
Formula: TypeAlias = Any  # an isl.Set of parameters
Relation: TypeAlias = Any  # an isl.Map
PARAM, IN, OUT = isl.dim_type.param, isl.dim_type.in_, isl.dim_type.out
SET, DIV = isl.dim_type.set, isl.dim_type.div

HUGE = 2**59  # a bound past this only says that a number from data has 64 bits
FEW_CASES = 8  # an index with no more of them does not repay coalescing

_NO_PARAMS = isl.Space.params_alloc(isl.DEFAULT_CONTEXT, 0)
ALWAYS, NEVER = isl.Set.universe(_NO_PARAMS), isl.Set.empty(_NO_PARAMS)

# Sizes, and whatever else is fixed for a call but not affine, are parameters named "$0", "$1"...
_INVARIANTS: dict[str, Expr] = {}
_serial = itertools.count()

# The methods of isl.PwAff for operators on two indices.
_ARITHMETIC = {"+": "add", "-": "sub", "minimum": "min", "maximum": "max"}
# And for each comparison, those that give the sets where it holds, and where it fails.
_COMPARISON_SETS = {
    "<": ("lt_set", "ge_set"),
    "<=": ("le_set", "gt_set"),
    ">": ("gt_set", "le_set"),
    ">=": ("ge_set", "lt_set"),
    "==": ("eq_set", "ne_set"),
    "!=": ("ne_set", "eq_set"),
}


@functools.cache
def _invariant_name(expr: Expr) -> str:
    name = f"${next(_serial)}"
    _INVARIANTS[name] = expr
    return name


def _space(names: Iterable[str]) -> Any:
    space = _NO_PARAMS
    for name in names:
        space = space.add_param_id(isl.Id(name))
    return space


def _parameter(name: str) -> Any:
    return isl.PwAff.from_aff(isl.Aff.param_on_domain_space_id(_space([name]), isl.Id(name)))


def _val(number: int) -> Any:
    return isl.Val(str(number))  # as text, it may have more than 64 bits


@functools.lru_cache(maxsize=8192)
@recursive
def affine(expr: Expr) -> Any:
    """An index for which `is_affine` holds, as an isl.PwAff."""
    match expr:
        case int():
            return isl.PwAff.from_aff(isl.Aff.val_on_domain(_NO_PARAMS, _val(expr)))
        case Var(name):
            return _parameter(name)
        case Op("select", (test, a, b)) if all(map(is_affine, expr.args)):
            if_true = affine(a).intersect_domain(holds(test))
            if_false = affine(b).intersect_domain(holds(test, False))
            return _in_fewer_cases(if_true.union_add(if_false))
        case Op(name, args) if all(is_affine(arg) and dtype_of(arg) is index for arg in args):
            match name, args:
                case _, (a, b) if name in _ARITHMETIC:
                    return _in_fewer_cases(getattr(affine(a), _ARITHMETIC[name])(affine(b)))
                case "neg", (a,):
                    return affine(a).neg()
                case "abs", (a,):
                    return affine(a).max(affine(a).neg())
                case "*", (a, int() as factor) | (int() as factor, a):
                    return affine(a).scale_val(_val(factor))
                case "//", (a, int() as divisor) if divisor > 0:
                    return affine(a).scale_down_val(_val(divisor)).floor()
                case "%", (a, int() as divisor) if divisor > 0:
                    return affine(a).mod_val(_val(divisor))
                case "<<", (a, int() as shift) if 0 <= shift < 63:
                    return affine(a * (1 << shift))
                case ">>", (a, int() as shift) if 0 <= shift < 63:
                    return affine(a // (1 << shift))
                case "*", _:
                    expanded = multiplied_out(expr)
                    if expanded.terms != {expr: 1}:
                        return affine(expanded.expr())
    return _parameter(_invariant_name(expr))


def _in_fewer_cases(function: Any) -> Any:
    """The cases of two operands multiply, though most of the products are empty or adjacent."""
    pieces = function.get_pieces() if function.n_piece() > 1 else []
    if sum(where.n_basic_set() for where, _ in pieces) <= FEW_CASES:
        return function
    parts = (isl.PwAff.alloc(coalesced(where), value) for where, value in pieces)
    return functools.reduce(isl.PwAff.union_add, parts)


@functools.lru_cache(maxsize=8192)
@recursive
def holds(test: Expr, outcome: bool = True) -> Formula:
    """Where a condition may have this outcome. It is exact if `is_affine(test)`."""
    match test:
        case Const(value):
            return ALWAYS if bool(value) == outcome else NEVER
        case Op("not", (inner,)):
            return holds(inner, not outcome)
        case Op("and" | "&" | "or" | "|" as name, (a, b)):
            first, second = holds(a, outcome), holds(b, outcome)
            needs_both = (name in ("and", "&")) == outcome
            return first.intersect(second) if needs_both else first.union(second)
        case Op(name, (a, b)) if name in _COMPARISON_SETS:
            by_arms = _split_on_arms(test if outcome else negate(test))
            if by_arms is not None:
                return by_arms
            if is_affine(test):
                holding, failing = _COMPARISON_SETS[name]
                return getattr(affine(a), holding if outcome else failing)(affine(b))
    return ALWAYS


def _split_on_arms(inequality: Expr) -> Formula | None:
    """Where an inequality with a minimum or a maximum in it may hold, from one for each arm.

    `x < min(a, b)` is `x < a and x < b`. That is one piece where isl's own minimum makes two, and
    it says something of x even if `a` is read from data. The `or` that `x < max(a, b)` gives is
    only a gain if isl cannot express an arm. None if there is nothing to gain.
    """
    room = slack(inequality)
    if room is None:
        return None
    form = linear(room)
    for atom, factor in form.terms.items():
        if not isinstance(atom, Op) or atom.name not in ("minimum", "maximum"):
            continue
        needs_both = atom.name == ("minimum" if factor > 0 else "maximum")
        if needs_both or not is_affine(atom):
            rest = form.plus(Linear({atom: factor}), -1)
            rooms = [rest.plus(linear(arm), factor).expr() for arm in atom.args]
            first, second = (holds(op(">=", one, 0)) for one in rooms)
            return first.intersect(second) if needs_both else first.union(second)
    return None


def all_hold(tests: Iterable[Expr], given: Formula = ALWAYS) -> Formula:
    for test in tests:
        given = _with_test(_Same(given), test)
    return given


def is_possible(test: Expr, outcome: bool, given: Formula) -> bool:
    """Whether a condition may have this outcome where `given` holds."""
    return _is_possible(test, outcome, _Same(given))


class _Same:
    """A formula as a key that is equal only for the very same object, which is quick to test.

    Each pass and each step walks through the same loops again. As `_with_test` is cached, they
    arrive at the same objects, and so find their answers in these caches too.
    """

    __slots__ = ("formula",)

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __hash__(self) -> int:
        return id(self.formula)

    def __eq__(self, other: Any) -> bool:
        return self.formula is other.formula


@functools.lru_cache(maxsize=8192)
def _with_test(given: _Same, test: Expr) -> Formula:
    return given.formula.intersect(holds(test))


@functools.lru_cache(maxsize=8192)
def _is_possible(test: Expr, outcome: bool, given: _Same) -> bool:
    return not given.formula.intersect(holds(test, outcome)).is_empty()


def equal(names: Iterable[str], values: Iterable[Expr]) -> list[Expr]:
    return [op("==", Var(name), value) for name, value in zip(names, values, strict=True)]


def _names(formula: Any) -> list[str]:
    return [formula.get_dim_name(PARAM, at) for at in range(formula.dim(PARAM))]


def only(formula: Formula, names: Collection[str]) -> Formula:
    """What the formula says of these variables and of the sizes: the others are existential."""
    for at, name in reversed(list(enumerate(_names(formula)))):
        if name not in names and name not in _INVARIANTS:
            formula = formula.project_out(PARAM, at, 1)
    return formula


def relation(formula: Formula, source: Sequence[str], target: Sequence[str]) -> Relation:
    """The formula as a map between tuples of its variables. Other variables stay parameters."""
    result = isl.Map.from_range(formula.align_params(_space([*source, *target])).from_params())
    return result.move_dims(IN, 0, PARAM, 0, len(source)).move_dims(OUT, 0, PARAM, 0, len(target))


def named(pairs: Relation, source: Sequence[str], target: Sequence[str]) -> Formula:
    """The inverse of `relation`."""
    for kind, names in ((IN, source), (OUT, target)):
        for at, name in enumerate(names):
            pairs = pairs.set_dim_id(kind, at, isl.Id(name))
        pairs = pairs.move_dims(PARAM, pairs.dim(PARAM), kind, 0, len(names))
    return pairs.params()


def coalesced(points: Formula | Relation) -> Any:
    """The same set or map in fewer parts. The empty ones go first, as isl can crash on them."""
    is_map = isinstance(points, isl.Map)
    parts = points.get_basic_maps() if is_map else points.get_basic_sets()
    others = [part for part in parts if not part.is_empty()]
    if len(others) < len(parts):
        wholes = map(isl.Map.from_basic_map if is_map else isl.Set.from_basic_set, others)
        points = functools.reduce(type(points).union, wholes, points.empty(points.get_space()))
    return points.coalesce()


def is_opaque(formula: Formula) -> bool:
    """Whether the formula rests on a value that isl knows only by name, such as `M * N`.

    A point of such a formula may be impossible.
    """
    return any(
        isinstance(_INVARIANTS.get(name), Op) and formula.involves_dims(PARAM, at, 1)
        for at, name in enumerate(_names(formula))
    )


def sample(formula: Formula) -> dict[Expr, int] | None:
    """Values of the variables and sizes for which the formula holds, if there are any."""
    point = formula.sample_point()
    if point.is_void():
        return None
    return {
        atom(name): point.get_coordinate_val(PARAM, at).to_python()
        for at, name in enumerate(_names(formula))
    }


def atom(name: str) -> Expr:
    return _INVARIANTS[name] if name in _INVARIANTS else Var(name)


def expression(aff: Any) -> Expr:
    """An isl.Aff of parameters as an index, rounded down."""
    denominator = aff.get_denominator_val()
    whole = aff.scale_val(denominator)
    numerator = Linear({}, whole.get_constant_val().to_python())
    for at in range(whole.dim(PARAM)):
        if factor := whole.get_coefficient_val(PARAM, at).to_python():
            numerator = numerator.plus(linear(atom(whole.get_dim_name(PARAM, at))), factor)
    for at in range(whole.dim(DIV)):
        if factor := whole.get_coefficient_val(DIV, at).to_python():
            numerator = numerator.plus(linear(expression(whole.get_div(at))), factor)
    return simplify(numerator.expr() // int(denominator.to_python()))


def piecewise(function: Any) -> Expr:
    """An isl.PwAff as an index; outside its domain, the value is that of any piece."""
    *pieces, (_, last) = function.coalesce().get_pieces()
    result = expression(last)
    for where, aff in pieces:
        result = select(all_of(conditions(where, function.domain())), expression(aff), result)
    return result


def conditions(formula: Formula, given: Formula) -> tuple[Expr, ...]:
    """The formula as few conditions, for a place where `given` holds."""
    if given.is_subset(formula):
        return ()
    remaining = coalesced(formula.compute_divs()).gist(given)
    alternatives = []
    # Coalescing may lose the definition of a quotient, so those are computed once more.
    for part in coalesced(remaining.compute_divs()).compute_divs().get_basic_sets():
        tests = [_comparison(constraint) for constraint in part.get_constraints()]
        # A constraint that only defines a quotient never fails.
        alternatives.append(all_of(test for test in tests if not holds(test, False).is_empty()))
    return conjuncts(simplify(any_of(alternatives)))


def _comparison(constraint: Any) -> Expr:
    value = expression(constraint.get_aff())
    constant = linear(value).constant
    if abs(constant) > HUGE:
        return as_expr(constant > 0 and not constraint.is_equality())
    return op("==", *sides(value)) if constraint.is_equality() else at_least_zero(value)
