"""Rewrites expressions so that Python's integers in them are exact, for the pass in integers.py.

Each integer is computed in the cheapest form that its use allows: its low 64 bits, its remainder by
a divisor, or all of it in 128 bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from tir.codegen.nodes import TOO_LARGE, Inline
from tir.codegen.passes.integer_widths import MOST_WIDE, NARROW, WIDE, Widths
from tir.ir.arith import is_invariant
from tir.ir.dtypes import DType, i64, index, real, truth, u64
from tir.ir.expr import Expr, Load, Op, Value, cast, const, dtype_of, op, select
from tir.ir.intervals import is_within
from tir.ir.operators import COMPARISONS, working_type
from tir.ir.stack import recursive
from tir.ir.traversal import rebuild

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
RING = ("+", "-", "*", "neg")  # they commute with taking a remainder by any divisor


def wide_call(function: str, *args: Expr, dtype: DType = index) -> Expr:
    return Inline(f"tir_wide_{function}({', '.join('{}' for _ in args)})", args, dtype)


def _power_of_two(expr: Expr) -> int | None:
    """The exponent, if this is a constant power of two."""
    if isinstance(expr, int) and expr > 0 and expr.bit_count() == 1:
        return expr.bit_length() - 1
    return None


def _is_mask(divisor: Expr, bits: int) -> bool:
    """Whether a remainder by this divisor follows from so many low bits."""
    exponent = _power_of_two(divisor)
    return exponent is not None and exponent <= bits


@dataclass(frozen=True)
class Values(Widths):
    """Only `visit`, `converted`, `clamped`, `low` and `to_float` give what the emitters can use."""

    # The host's code around CUDA kernels has no checks. There, this collects the tests that must
    # fail the call before the statement runs.
    host_refusals: list[Expr] | None = None

    def unless(self, is_too_large: Expr, value: Expr, stand_in: Expr = 0) -> Expr:
        """The value, with a check that fails the call if it is too large.

        `stand_in` is what the kernel goes on with after a failed check.
        """
        if is_invariant(is_too_large):
            self.version.kernel.refusals.append(is_too_large)
            return value
        if self.host_refusals is not None:
            self.host_refusals.append(is_too_large)
            return value
        passes = Op("check", (cast(is_too_large, index), 1, TOO_LARGE), truth)
        return Inline("({} ? {} : {})", (passes, value, stand_in))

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
                test = self.visit(test)
                return _with(node, test, *(self.converted(arm, node.dtype) for arm in arms))
        working = working_type(node.name, types)
        if node.name in COMPARISONS and not working.is_float:
            if all(self.is_narrow(arg) for arg in node.args if dtype_of(arg) is index):
                return _with(node, *map(self.low, node.args))
            return _with(node, wide_call("compare", *map(self.whole, node.args)), 0)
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
        return self.low(expr) if self.is_narrow(expr) else wide_call("clamp", self.whole(expr))

    @recursive
    def low(self, expr: Expr, is_address: bool = False) -> Expr:
        """The low 64 bits.

        An address is known to be in range, and keeps its form so that the emitters see its strides.
        """
        if isinstance(expr, int) and not is_within((expr, expr), NARROW):
            return wide_call("low", const(expr, u64))
        if not isinstance(expr, Op) or expr.dtype is not index:
            return self.visit(expr)  # type: ignore[no-any-return]
        match expr.name, expr.args:
            case "cast", (operand,):
                return _with(expr, self.visit(operand))
            case "select", (test, *arms):
                return _with(expr, self.visit(test), *(self.low(arm, is_address) for arm in arms))
            case name, args if name in RING:
                if is_address or self.is_commonly_narrow(expr):  # and so are its parts
                    return _with(expr, *(self.low(arg, is_address=True) for arg in args))
                # A signed number that wraps is undefined in CUDA.
                return cast(self._unsigned(expr), index)
            case name, args if name in WRAPPING:
                return _with(expr, *(self.low(arg, is_address) for arg in args))
            case "<<" | "**", (base, amount) if self.is_narrow(amount):
                return _with(expr, self.low(base), self.low(amount))
            case "%", (value, by) if _is_mask(by, 64) and not self.is_always_narrow(value):
                return self.low(value & (by - 1))
            case _, args if all(map(self.is_narrow, args)):
                return _with(expr, *map(self.low, args))
            case "//", (value, divisor) if (bits := _power_of_two(divisor)) is not None:
                return self.low(value >> bits)
            case ">>", (value, int() as shift) if 0 <= shift <= 64:
                return wide_call("low", wide_call("right", self.wide(value), shift))
        return wide_call("low", self._wide_operator(expr))

    @recursive
    def _unsigned(self, expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.dtype is index and expr.name in RING:
            return Op(expr.name, tuple(map(self._unsigned, expr.args)), u64)
        return cast(expr if isinstance(expr, int) else self.low(expr), u64)

    @recursive
    def to_float(self, expr: Expr) -> Expr:
        if self.is_narrow(expr):
            return cast(self.low(expr), real)
        rough = None if self.is_wide(expr) else self._in_floats(expr)
        if rough is None:
            return wide_call("float", self.whole(expr), dtype=real)
        exact = wide_call("float", self.wide(expr), dtype=real)
        return select(self._is_too_large(expr), rough, exact)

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
        """All of an integer. The call fails if 128 bits do not hold it."""
        if self.is_wide(expr):
            return self.wide(expr)
        return self.unless(self._is_too_large(expr), self.wide(expr))

    @recursive
    def wide(self, expr: Expr) -> Expr:
        """The low 128 bits."""
        if dtype_of(expr) is not index or self.is_narrow(expr):
            return self.low(expr)
        if isinstance(expr, int):
            return wide_call("of", const(expr >> 64, i64), const(expr, u64))
        assert isinstance(expr, Op)
        match expr.name, expr.args:
            case "cast", (operand,):
                return self.low(operand)
            case "select", (test, then, otherwise):
                parts = self.visit(test), self.wide(then), self.wide(otherwise)
                return Inline("({} ? (tir_wide){} : (tir_wide){})", parts)
        return self._wide_operator(expr)

    def _wide_operator(self, expr: Op) -> Expr:
        match expr.name, expr.args:
            case name, args if name in WRAPPING:
                return wide_call(WRAPPING[name], *map(self.wide, args))
            case "<<" | "**" as name, (base, amount):
                function = "left" if name == "<<" else "pow"
                return wide_call(function, self.wide(base), self.whole(amount))
            case "%", (value, divisor) if _is_mask(divisor, 128):
                return wide_call("and", self.wide(value), self.wide(divisor - 1))
            case "%", (value, divisor) if self.is_narrow(divisor):
                return self._remainder(value, divisor)
        return wide_call(WHOLE[expr.name], *map(self.whole, expr.args))

    @recursive
    def _remainder(self, expr: Expr, divisor: Expr) -> Expr:
        """`expr % divisor` for a divisor of 64 bits.

        The remainders of the parts stay small, however large the parts are.
        """
        by = self.low(divisor)
        if is_within(self.scope.bounds(expr), WIDE):
            return wide_call("mod", self.whole(expr), by)
        match expr:
            case int() as huge if isinstance(divisor, int):
                return huge % divisor
            case Op(name, args) if name in RING:
                remainders = [self._remainder(arg, divisor) for arg in args]
                return wide_call("mod", wide_call(WRAPPING[name], *remainders), by)
            case Op("**", (base, power)):
                small = self.low(base) if self.is_narrow(base) else self._remainder(base, divisor)
                return wide_call("pow_mod", small, self.whole(power), by)
            case Op("<<", (value, amount)):
                scale = Op("**", (2, amount), index)
                return self._remainder(Op("*", (value, scale), index), divisor)
            case Op(">>", (value, int() as shift)) if 0 <= shift < 63:
                return self._remainder(value // 2**shift, divisor)
            case Op("//", (value, int() as first)) if isinstance(divisor, int) and first > 0:
                if 0 < first * divisor < 2**63:  # x // a % b is x % (a * b) // a
                    return wide_call("div", self._remainder(value, first * divisor), first)
            case Op("select", (test, *arms)):
                parts = self.visit(test), *(self._remainder(arm, divisor) for arm in arms)
                return Inline("({} ? {} : {})", parts)
        return wide_call("mod", self.whole(expr), by)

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
    """The operator on rewritten operands.

    Nothing is folded, as they may be no more than the low bits of what they stand for.
    """
    return node if args == node.args else replace(node, args=args)
