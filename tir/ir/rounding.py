"""Keeps a value's rounding as it is, wherever steps and passes move its expression.

A product is fused with an addition that stands directly on it, unless `rounded` is in between.
"""

from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Load, Op, Scalar, cast, factors_of, is_const, number, rounded
from tir.ir.nodes import memoized
from tir.ir.stack import recursive


def as_stored(value: Expr, dtype: DType) -> Expr:
    """What an element of this type reads back as after a store of `value`.

    Call it before substituting for any variable.
    """
    return rounded(cast(settled(value), dtype))


@memoized
@recursive
def settled(expr: Expr) -> Expr:
    """The same expression, in which the same products are fused however many of its variables
    become known.

    Knowing them can remove a selection between a product and a sum, or make a product constant.
    Such products are never fused.
    """
    if not isinstance(expr, Op):
        return expr
    args = tuple(map(settled, expr.args))
    if expr.name in ("+", "-"):
        args = tuple(arg if _is_lasting_product(arg) else rounded(arg) for arg in args)
    return expr if args == expr.args else Op(expr.name, args, expr.dtype)


@recursive
def _is_lasting_product(expr: Expr) -> bool:
    """Whether it stays a product, or becomes an exact one, when its variables become known."""
    if isinstance(expr, Op) and expr.name == "neg":
        return _is_lasting_product(expr.args[0])
    return any(map(_is_data_or_zero, factors_of(expr) or ()))


@recursive
def _is_data_or_zero(factor: Expr) -> bool:
    """A product with 0, as at a padded border, is exact: fusing it makes no difference."""
    match factor:
        case Op("select", (_, *arms)) if all(map(_is_data_or_zero, arms)):
            return True
    return number(factor) == 0 if is_const(factor) else _needs_data(factor)


@memoized
@recursive
def _needs_data(expr: Expr) -> bool:
    """Whether no values of the variables and sizes make an expression constant."""
    match expr:
        case Op("select", (test, then, otherwise)):
            return _needs_data(test) or (_needs_data(then) and _needs_data(otherwise))
        case Op("and" | "or", args):
            return all(map(_needs_data, args))
        case Op(_, args):
            return any(map(_needs_data, args))
    return isinstance(expr, Load | Scalar)


@memoized
@recursive
def unrounded(expr: Expr) -> Expr:
    """An expression without its `rounded` operators, for matching it against a pattern."""
    if not isinstance(expr, Op):
        return expr
    args = tuple(map(unrounded, expr.args))
    return args[0] if expr.name == "rounded" else Op(expr.name, args, expr.dtype)
