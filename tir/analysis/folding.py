"""Constant folding for proofs about terms. It holds for all data, inf and NaN included."""

from collections.abc import Mapping

from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, cast, const, is_const, number, select
from tir.ir.operators import identity
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite


def is_number(expr: Expr, value: float) -> bool:
    """Whether an expression is a constant with this value, in any type."""
    return is_const(expr) and number(expr) == value


def is_zero(expr: Expr) -> bool:
    return is_number(expr, 0)


def identity_term(reducer: str, dtype: DType) -> Expr:
    """The term that leaves a reduction's result as it is."""
    return const(identity(reducer, dtype), dtype)


def is_identity(block: Block, term: Expr | None) -> bool:
    """Whether a block is an update, and a constant term would leave its target as it is."""
    if term is None or block.reducer is None:
        return False
    return is_number(term, number(identity_term(block.reducer, block.target.dtype)))


def fold(expr: Expr, known: Mapping[Load, Expr]) -> Expr:
    """An expression with some loads known. It is a constant only if it is for all other data."""

    def rule(node: object) -> Expr | None:
        match node:
            case Load():
                return known.get(node)
            case Op("select", (_, then, otherwise), dtype) if then == otherwise:
                return cast(then, dtype)
            case Op("*" | "&" | "//", args, dtype) if not dtype.is_float:
                return const(0, dtype) if any(map(is_zero, args)) else None
        return None

    return rewrite(expr, rule)


def selection_tests(expr: Expr) -> list[Expr]:
    """The conditions of the selections in an expression, outermost first."""
    return [node.args[0] for node in find(expr, Op) if node.name == "select"]


def with_outcome(expr: Expr, test: Expr, outcome: Expr) -> Expr:
    """An expression with each selection on `test` made, given that it is TRUE or FALSE."""

    def rule(node: Op) -> Expr | None:
        if node.name == "select" and node.args[0] == test:
            return select(outcome, *node.args[1:])
        return None

    return rewrite(expr, rule, Op)
