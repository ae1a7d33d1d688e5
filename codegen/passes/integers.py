"""Makes arithmetic on Python's integers exact, as the proofs take it to be.

The emitters compute it in 64 bits.

A sum or a product that wraps still has the right low bits, and those are all that an index or a
store needs. A comparison, a division, a loop's bound or a conversion to a float needs its operands
whole. Where their bounds do not show that 64 bits hold them, they are computed in 128, or modulo
the divisor. What might outgrow that too is checked.

Bounds that grow with the sizes are tested when the kernel is called. A nest that would wrap at
sizes that can really occur gets two versions, and the one for small sizes stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tir.codegen.nodes import (
    BAD_SIZES,
    TOO_LARGE,
    Alloc,
    If,
    Inline,
    Let,
    Raw,
    Store,
    allocated,
    lowered_names,
    under,
)
from tir.codegen.passes.growth import ONE, ZERO, Monomial, Polynomial, Scope, divides
from tir.ir.arith import is_affine, is_invariant, solve
from tir.ir.dtypes import DType, i64, index, real, truth, u64
from tir.ir.expr import (
    Expr,
    Load,
    Op,
    Scalar,
    Value,
    Var,
    all_of,
    any_of,
    cast,
    const,
    dtype_of,
    negate,
    op,
    select,
)
from tir.ir.intervals import is_within
from tir.ir.nodes import Stmt
from tir.ir.operators import COMPARISONS, working_type
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, rebuild, variables
from tir.ir.tree import claim, substitute

NARROW, WIDE = i64.limits, (-(2**127), 2**127 - 1)
# What tests in doubles allow. The rest of the range is room for their rounding.
MOST_NARROW, MOST_WIDE = 9.2e18, 1.7e38
COMMON_SIZE = 2**10  # a test of the sizes is only worth making if sizes like this pass it
COMMON_DATA = 2**40  # a loop's bound from data is seldom past this
MOST_FACTOR = 2**16  # by which a number may exceed a count of iterations, and still be taken to fit

# The functions of integers.h. The low bits of the first kind follow from their operands' low bits.
WRAPPING = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "neg": "neg",
    "&": "and",
    "|": "or",
    "^": "xor",
    "~": "not",
}
WHOLE = {"//": "div", "%": "mod", ">>": "right", "abs": "abs", "minimum": "min", "maximum": "max"}


def make_integers_exact(program: Program) -> Program:
    """It comes last: any algebra after it could make numbers that it has not seen."""
    call = _Call(lowered_names(program), set(_iteration_counts(program.body, Scope(), ONE)))
    body = _nests(program.body, call)
    tests = [*_beyond(call.narrow, MOST_NARROW), *_beyond(call.wide, MOST_WIDE), *call.refusals]
    return replace(program, body=(*_refusing(tests, BAD_SIZES), *body))


def split_off_size_test(program: Program) -> tuple[Body, Program]:
    """The test of the sizes that the pass put first, if it did, and the program without that."""
    match program.body:
        case [If(body=[refusal]) as test, *rest] if refusal == _returning(BAD_SIZES):
            return (test,), replace(program, body=tuple(rest))
    return (), program


@dataclass
class _Call:
    """What the whole kernel assumes of its sizes, and tests before it starts."""

    taken: set[str]
    counts: set[Monomial]  # the products of sizes that count some nest's iterations
    narrow: Polynomial = ZERO  # 64 bits hold it
    wide: Polynomial = ZERO  # 128 bits hold it
    refusals: list[Expr] = field(default_factory=list)

    def is_modest(self, bound: Polynomial) -> bool:
        """Whether 64 bits hold a bound in every call that would ever finish."""
        return all(
            factor <= MOST_FACTOR and (len(monomial) == 1 or divides(monomial, self.counts))
            if monomial
            else factor <= 2**60
            for monomial, factor in bound.terms.items()
        )


def _iteration_counts(body: Body, scope: Scope, count: Polynomial) -> Iterator[Monomial]:
    yield from count.terms
    for stmt in body:
        if isinstance(stmt, For):
            inner = scope.over(stmt.var, stmt.start, stmt.stop)
            yield from _iteration_counts(stmt.body, inner, count * scope.growth(stmt.extent).above)
        elif hasattr(stmt, "body"):
            inner = scope.naming(stmt.var, stmt.value) if isinstance(stmt, Let) else scope
            yield from _iteration_counts(stmt.body + getattr(stmt, "otherwise", ()), inner, count)


def _nests(body: Body, call: _Call) -> Body:
    @recursive
    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, Alloc):
            return (
                Alloc(_Place(_Version(call), Scope()).visit(stmt.buffers), _nests(stmt.body, call)),
            )
        fast = _Version(call, for_small_sizes=True)
        scalars = [one for one in dict.fromkeys(find(stmt, Scalar)) if one.dtype is i64]
        found = _Place(fast, Scope()).by_magnitude(scalars, (stmt,))
        if not (tests := _beyond(fast.assumed, MOST_NARROW)):
            return found
        return (If(negate(tests[0]), found, _Place(_Version(call), Scope()).statement(stmt)),)

    return rebuild(body, visit)


def _beyond(bound: Polynomial, most: float) -> list[Expr]:
    return [op(">", bound.expr(), const(most, real))] if bound.terms else []


def _refusing(tests: list[Expr], status: int) -> Body:
    return under([any_of(dict.fromkeys(tests))], (_returning(status),))


def _returning(status: int) -> Raw:
    return Raw((f"return {status};",))


@dataclass
class _Version:
    """One version of a nest."""

    call: _Call
    for_small_sizes: bool = False
    assumed: Polynomial = ZERO  # if it is for small sizes, what 64 bits must hold


def _wide_call(function: str, *args: Expr, dtype: DType = index) -> Expr:
    return Inline(f"tir_wide_{function}({', '.join('{}' for _ in args)})", args, dtype)


def _launches(stmt: Stmt) -> bool:
    return any(loop.axis for loop in find(stmt, For))


def _cost(body: Body) -> int:
    return len(list(find(body, Inline)))


def _power_of_two(expr: Expr) -> int | None:
    """The exponent, if this is a constant power of two."""
    return (
        expr.bit_length() - 1
        if isinstance(expr, int) and expr > 0 and expr.bit_count() == 1
        else None
    )


@dataclass(frozen=True)
class _Place:
    """Rewrites what stands at one place.

    Only `visit`, `low`, `clamped` and `to_float` give values that the emitters can use.
    """

    version: _Version
    scope: Scope
    host_refusals: list[Expr] | None = (
        None  # in the code that launches kernels, which has no checks: the tests to make first
    )

    # Statements

    def statement(self, stmt: Stmt) -> Body:
        is_host = _launches(stmt)
        if is_host and self.host_refusals is not None and isinstance(stmt, For) and stmt.axis:
            return self._statement(
                stmt
            )  # nothing may come between a kernel's loops, so the refusals go before them all
        refusals: list[Expr] = []
        found = replace(self, host_refusals=refusals if is_host else None)._statement(stmt)
        return (*_refusing(refusals, TOO_LARGE), *found)

    def _statement(self, stmt: Stmt) -> Body:
        match stmt:
            case For():
                return self._loop(stmt)
            case Let():
                return self._let(stmt)
            case Store(target, value):
                return (
                    replace(
                        rebuild(replace(stmt, value=0), self.visit),
                        value=self.converted(value, target.dtype),
                    ),
                )
        inner = replace(self, host_refusals=None)
        return (
            rebuild(
                stmt,
                lambda child: (
                    inner.statement(child) if isinstance(child, Stmt) else self.visit(child)
                ),
            ),
        )

    def _inside(self, scope: Scope, body: Body, in_kernel: bool = False) -> Body:
        return rebuild(
            body, _Place(self.version, scope, self.host_refusals if in_kernel else None).statement
        )

    def _loop(self, loop: For) -> Body:
        if loop.kind == "vectorized" and (solved := self._with_lanes_solved(loop)):
            return self._statement(solved)
        start, stop = self.clamped(loop.start), self.clamped(loop.stop)
        # Clamping cuts a loop short. That only shows if what is left of it is short enough to
        # finish.
        is_far = (
            self.scope.bounds(loop.start)[1] > 2**62 and self.scope.bounds(loop.stop)[1] > NARROW[1]
        )
        is_far |= (
            self.scope.bounds(loop.stop)[0] < -(2**62)
            and self.scope.bounds(loop.start)[0] < NARROW[0]
        )
        if is_far and not (self.is_narrow(loop.start) and self.is_narrow(loop.stop)):
            leaves = op("or", op("<", loop.start, NARROW[0]), op(">", loop.stop, NARROW[1]))
            stop = self._unless(
                self.visit(op("and", op("<", loop.start, loop.stop), leaves)),
                stop,
                self.low(NARROW[0]),
            )
        body = self._inside(
            self.scope.over(loop.var, loop.start, loop.stop), loop.body, in_kernel=bool(loop.axis)
        )
        return (replace(loop, start=start, stop=stop, body=body),)

    def _with_lanes_solved(self, loop: For) -> Let | None:
        """The emitter solves an inequality for the lane.

        If that may wrap, it is done here, and the solution gets a name.
        """
        for test in find(loop.body, Op):
            if (
                test.name not in COMPARISONS
                or not is_affine(test)
                or not variables(test) <= {loop.var, *self.scope.ranges}
            ):
                continue
            solved = solve(test, loop.var)
            if solved is None or self.is_narrow(solved[1]):
                continue
            is_stop, bound = solved
            var = claim(f"{loop.var}_bound", self.version.call.taken)
            named = op("<" if is_stop else ">=", Var(loop.var), Var(var))
            return Let(
                var,
                op("minimum", op("maximum", bound, loop.start), loop.stop),
                (_swapped(loop, test, named),),
            )
        return None

    def _let(self, let: Let) -> Body:
        if self.is_narrow(let.value):
            return self._narrow_lets(let, [])
        # A variable has 64 bits, so this takes two.
        whole, (least, greatest) = self.whole(let.value), self.scope.bounds(let.value)
        low, high = let.var, claim(f"{let.var}_high", self.version.call.taken)
        ranges = {
            **self.scope.ranges,
            low: NARROW,
            high: (max(least, WIDE[0]) >> 64, min(greatest, WIDE[1]) >> 64),
        }
        joined = Var(high) * 2**64 + Var(low) % 2**64
        body = self._inside(
            Scope(ranges, self.scope.growths), substitute(let.body, {let.var: joined})
        )
        return (
            Let(
                low,
                _wide_call("low", whole),
                (Let(high, _wide_call("low", _wide_call("right", whole, 64)), body),),
            ),
        )

    def _narrow_lets(self, let: Let, from_data: list[Var]) -> Body:
        """Lets that stand directly in one another, as a loop's two bounds do, share one test of
        their magnitudes.
        """
        inner = _Place(self.version, self.scope.naming(let.var, let.value))
        if inner.scope.growth(Var(let.var)).magnitude.at(1) > COMMON_DATA:
            from_data = [*from_data, Var(let.var)]
        match let.body:
            case [Let() as second] if not _launches(second) and inner.is_narrow(second.value):
                body = inner._narrow_lets(second, from_data)
            case _:
                body = inner.by_magnitude(from_data, let.body)
        return (Let(let.var, self.low(let.value), body),)

    def by_magnitude(self, numbers: Sequence[Var | Scalar], body: Body) -> Body:
        """Numbers from data may need all their 64 bits, but seldom do.

        If they cost a body speed, it gets two versions.
        """
        general = self._inside(self.scope, body)
        is_shared = any(
            buffer.scope == "shared" for buffer in allocated(body).values()
        )  # two versions would need it twice
        if not numbers or not _cost(general) or (is_shared and not any(map(_launches, body))):
            return general
        fast = self._inside(self.scope.limited([one.name for one in numbers], COMMON_DATA), body)
        if _cost(fast) == _cost(general):
            return general
        tests = [
            op(name, one, limit)
            for one in numbers
            for name, limit in ((">", -COMMON_DATA), ("<", COMMON_DATA))
        ]
        return (If(all_of(tests), fast, general),)

    # What is known

    def _is_always_narrow(self, expr: Expr) -> bool:
        """Whether 64 bits hold an integer, at all sizes that the kernel will now accept."""
        if is_within(self.scope.bounds(expr), NARROW):
            return True
        bound, call = self.scope.growth(expr).magnitude, self.version.call
        if fits := call.is_modest(bound):
            call.narrow = call.narrow.union(bound)
        return fits

    def is_narrow(self, expr: Expr) -> bool:
        """Whether 64 bits hold an integer, at all sizes that this version will now be for."""
        if self._is_always_narrow(expr):
            return True
        bound, version = self.scope.growth(expr).magnitude, self.version
        if version.for_small_sizes and bound.at(COMMON_SIZE) < MOST_NARROW:
            version.assumed = version.assumed.union(bound)
            return True
        return False

    def _is_wide(self, expr: Expr) -> bool:
        """Whether 128 bits hold an integer, at all sizes that the kernel will now accept."""
        if is_within(self.scope.bounds(expr), WIDE) or self.is_narrow(expr):
            return True
        bound = self.scope.growth(expr).magnitude
        if fits := bound.at(2**24) < MOST_WIDE / 2**16:
            self.version.call.wide = self.version.call.wide.union(bound)
        return fits

    def _unless(self, is_too_large: Expr, value: Expr, stand_in: Expr = 0) -> Expr:
        """A value that the call fails without."""
        if is_invariant(is_too_large):
            self.version.call.refusals.append(is_too_large)
            return value
        if self.host_refusals is not None:
            self.host_refusals.append(is_too_large)
            return value
        return Inline(
            "({} ? {} : {})",
            (Op("check", (cast(is_too_large, index), 1, TOO_LARGE), truth), value, stand_in),
        )

    # Values for the emitters

    @recursive
    def visit(self, node: Any) -> Any:
        """Any node. A Python integer that stands in it directly is cut to its low bits."""
        if isinstance(node, Load):
            indices = tuple(self.low(one, is_address=True) for one in node.indices)
            return node if indices == node.indices else replace(node, indices=indices)
        if not isinstance(node, Op):
            return node if isinstance(node, Value) else rebuild(node, self.visit)
        if node.dtype is index:
            return self.low(node, is_address=True)
        types = tuple(map(dtype_of, node.args))
        if index not in types:
            return _with(node, *map(self.visit, node.args))
        match node.name, node.args:
            case "check", (place, extent, status):
                return _with(node, self.clamped(place), self.low(extent, is_address=True), status)
            case "cast", (operand,):
                return _with(node, self.converted(operand, node.dtype))
            case "select", (test, *arms):
                return _with(
                    node, self.visit(test), *(self.converted(arm, node.dtype) for arm in arms)
                )
        working = working_type(node.name, types)
        if node.name in COMPARISONS and not working.is_float:
            if all(self.is_narrow(arg) for arg in node.args if dtype_of(arg) is index):
                return _with(node, *map(self.low, node.args))
            return _with(node, _wide_call("compare", *map(self.whole, node.args)), 0)
        return _with(node, *(self.converted(arg, working) for arg in node.args))

    def converted(self, expr: Expr, dtype: DType) -> Expr:
        """An operand that is about to be converted to a type."""
        if dtype_of(expr) is not index or isinstance(expr, int):
            return self.visit(expr)  # type: ignore[no-any-return]
        if dtype.is_integer or self.is_narrow(expr):
            return self.low(expr)
        return self.to_float(expr) if dtype.is_float else self.clamped(expr)

    def clamped(self, expr: Expr) -> Expr:
        """The nearest number that 64 bits hold."""
        return self.low(expr) if self.is_narrow(expr) else _wide_call("clamp", self.whole(expr))

    @recursive
    def low(self, expr: Expr, is_address: bool = False) -> Expr:
        """The low 64 bits.

        An address is known to be in range, and keeps its form so that the emitters see its strides.
        """
        if isinstance(expr, int) and not is_within((expr, expr), NARROW):
            return _wide_call("low", const(expr, u64))
        if not isinstance(expr, Op) or expr.dtype is not index:
            return self.visit(expr)  # type: ignore[no-any-return]
        match expr.name, expr.args:
            case "cast", (operand,):
                return _with(expr, self.visit(operand))
            case "select", (test, *arms):
                return _with(expr, self.visit(test), *(self.low(arm, is_address) for arm in arms))
            case "+" | "-" | "*" | "neg", args if not is_address and not self._is_commonly_narrow(
                expr
            ):
                return cast(
                    self._unsigned(expr), index
                )  # a signed number that wraps is undefined in CUDA
            case "+" | "-" | "*" | "neg", args:
                return _with(
                    expr, *(self.low(arg, is_address=True) for arg in args)
                )  # its parts are as narrow
            case name, args if name in WRAPPING:
                return _with(expr, *(self.low(arg, is_address) for arg in args))
            case "<<" | "**", (base, amount) if self.is_narrow(amount):
                return _with(expr, self.low(base), self.low(amount))
            case "%", (value, divisor) if _power_of_two(divisor) in range(
                65
            ) and not self._is_always_narrow(value):
                return self.low(value & (divisor - 1))
            case _, args if all(map(self.is_narrow, args)):
                return _with(expr, *map(self.low, args))
            case "//", (value, divisor) if (bits := _power_of_two(divisor)) is not None:
                return self.low(value >> bits)
            case ">>", (value, int() as shift) if 0 <= shift <= 64:
                return _wide_call("low", _wide_call("right", self.wide(value), shift))
        return _wide_call("low", self._wide_operator(expr))

    def _is_commonly_narrow(self, expr: Expr) -> bool:
        return (
            is_within(self.scope.bounds(expr), NARROW)
            or self.scope.growth(expr).magnitude.at(COMMON_SIZE) < MOST_NARROW
        )

    @recursive
    def _unsigned(self, expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.dtype is index and expr.name in ("+", "-", "*", "neg"):
            return Op(expr.name, tuple(map(self._unsigned, expr.args)), u64)
        return cast(expr if isinstance(expr, int) else self.low(expr), u64)

    @recursive
    def to_float(self, expr: Expr) -> Expr:
        if self.is_narrow(expr):
            return cast(self.low(expr), real)
        if self._is_wide(expr) or (rough := self._in_floats(expr)) is None:
            return _wide_call("float", self.whole(expr), dtype=real)
        return select(
            self._is_too_large(expr), rough, _wide_call("float", self.wide(expr), dtype=real)
        )

    @recursive
    def _in_floats(self, expr: Expr) -> Expr | None:
        """A huge integer to within a few roundings, unless its terms might cancel."""
        match expr:
            case int():
                return const(expr, real)
            case Op("select", (test, then, otherwise)):
                return select(self.visit(test), self.to_float(then), self.to_float(otherwise))
            case Op("<<", (value, amount)):
                return self.to_float(value) * op("exp2", self.to_float(amount))
            case Op("*" | "**" | "neg" | "abs" | "minimum" | "maximum" as name, args):
                return op(name, *map(self.to_float, args))
            case Op("+" | "-" as name, args) if any(map(self.is_narrow, args)):
                return op(name, *map(self.to_float, args))
        return None

    # Values of 128 bits, which only the functions of integers.h take

    def whole(self, expr: Expr) -> Expr:
        return (
            self.wide(expr)
            if self._is_wide(expr)
            else self._unless(self._is_too_large(expr), self.wide(expr))
        )

    @recursive
    def wide(self, expr: Expr) -> Expr:
        """The low 128 bits."""
        if dtype_of(expr) is not index or self.is_narrow(expr):
            return self.low(expr)
        if isinstance(expr, int):
            return _wide_call("of", const(expr >> 64, i64), const(expr, u64))
        assert isinstance(expr, Op)
        match expr.name, expr.args:
            case "cast", (operand,):
                return self.low(operand)
            case "select", (test, then, otherwise):
                return Inline(
                    "({} ? (tir_wide){} : (tir_wide){})",
                    (self.visit(test), self.wide(then), self.wide(otherwise)),
                )
        return self._wide_operator(expr)

    def _wide_operator(self, expr: Op) -> Expr:
        match expr.name, expr.args:
            case name, args if name in WRAPPING:
                return _wide_call(WRAPPING[name], *map(self.wide, args))
            case "<<" | "**" as name, (base, amount):
                return _wide_call(
                    "left" if name == "<<" else "pow", self.wide(base), self.whole(amount)
                )
            case "%", (value, divisor) if _power_of_two(divisor) in range(129):
                return _wide_call("and", self.wide(value), self.wide(divisor - 1))
            case "%", (value, divisor) if self.is_narrow(divisor):
                return self._remainder(value, divisor)
        return _wide_call(WHOLE[expr.name], *map(self.whole, expr.args))

    @recursive
    def _remainder(self, expr: Expr, divisor: Expr) -> Expr:
        """`expr % divisor` for a divisor of 64 bits.

        The remainders of the parts stay small, however large the parts are.
        """
        by = self.low(divisor)
        match None if is_within(self.scope.bounds(expr), WIDE) else expr:
            case int() as huge if isinstance(divisor, int):
                return huge % divisor
            case Op("+" | "-" | "*" | "neg" as name, args):
                return _wide_call(
                    "mod",
                    _wide_call(WRAPPING[name], *(self._remainder(arg, divisor) for arg in args)),
                    by,
                )
            case Op("**", (base, power)):
                small = self.low(base) if self.is_narrow(base) else self._remainder(base, divisor)
                return _wide_call("pow_mod", small, self.whole(power), by)
            case Op("<<", (value, amount)):
                return self._remainder(
                    Op("*", (value, Op("**", (2, amount), index)), index), divisor
                )
            case Op(">>", (value, int() as shift)) if 0 <= shift < 63:
                return self._remainder(value // 2**shift, divisor)
            case Op("//", (value, int() as first)) if (
                isinstance(divisor, int) and first > 0 and 0 < first * divisor < 2**63
            ):
                return _wide_call("div", self._remainder(value, first * divisor), first)
            case Op("select", (test, *arms)):
                return Inline(
                    "({} ? {} : {})",
                    (self.visit(test), *(self._remainder(arm, divisor) for arm in arms)),
                )
        return _wide_call("mod", self.whole(expr), by)

    def _is_too_large(self, expr: Expr) -> Expr:
        """A test at run time, which holds if 128 bits may not be enough."""
        return op(">", self._estimate(expr), const(MOST_WIDE, real))

    @recursive
    def _estimate(self, expr: Expr) -> Expr:
        """A double that is at least an integer's magnitude, but for rounding."""
        if is_within(self.scope.bounds(expr), WIDE):
            return abs(self.to_float(expr))
        if not isinstance(expr, Op):
            return abs(const(expr, real))
        match expr.name, expr.args:
            case "select", (test, then, otherwise):
                return select(self.visit(test), self._estimate(then), self._estimate(otherwise))
            case "<<", (value, amount):
                return self._estimate(value) * op("exp2", self._estimate(amount))
            case "*" | "**" as name, args:
                return op(name, *map(self._estimate, args))
            case "//" | ">>" | "neg" | "abs" | "~", (value, *_):
                return self._estimate(value)
            case "%", (_, divisor):
                return self._estimate(divisor)
        total = op("+", *map(self._estimate, expr.args))
        return total * 2 if expr.name in ("&", "|", "^") else total


def _with(node: Op, *args: Expr) -> Op:
    """The operator on rewritten operands, with no folding: they may be no more than the low bits of
    what they stand for.
    """
    return node if args == node.args else replace(node, args=args)


@recursive
def _swapped(root: Any, old: Expr, new: Expr) -> Any:
    return (
        new
        if isinstance(root, Op) and root == old
        else rebuild(root, lambda child: _swapped(child, old, new))
    )
