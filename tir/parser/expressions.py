"""Reads expressions. Nothing that the text names is ever run: a helper function is read and inlined."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import numbers
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tir import reductions
from tir.analysis.limits import MOST_HELPERS, check_size
from tir.arith import ceil_div, row_major, simplify
from tir.draft import Draft
from tir.dtypes import BufferType, DType, index, real, truth
from tir.errors import ProgramError, unknown
from tir.expr import (
    Expr,
    Size,
    Value,
    Var,
    all_of,
    as_expr,
    as_stored,
    cast,
    condition,
    const,
    dtype_of,
    is_const,
    negate,
    number,
    op,
    select,
)
from tir.language import LOOPS, REDUCTIONS, WORDS, Form, Function, literal
from tir.layout import index_map
from tir.parser.source import Source, from_function, surroundings, unquoted
from tir.stack import recursive
from tir.stmt import Buffer
from tir.tiling import Layout
from tir.tree import touched

BINARY = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
UNARY = {ast.USub: "neg", ast.Invert: "~", ast.Not: "not"}

# Python's and NumPy's own functions that have a plain meaning here.
KNOWN: dict[Any, Any] = {
    range: Form("range"), len: Form("len"), abs: Function("abs"), np.abs: Function("abs"), int: index, float: real, bool: truth,
    min: Form("least"), max: Form("greatest"), sum: Form("sum"), any: Form("any"), all: Form("all"),
    **{getattr(module, name): word for name, word in WORDS.items() if isinstance(word, Function)
       for module in (np, math) if hasattr(module, name) and (module is np or name not in ("floor", "ceil"))},
}  # fmt: skip


@dataclass(frozen=True)
class Variable:
    """What `x = ...` bound: an expression that stands for x, and the assignment's target."""

    value: Expr
    origin: ast.AST
    is_mutable: bool = False


@dataclass(frozen=True)
class Reader:
    draft: Draft
    source: Source
    outside: Mapping[str, Any]  # the names around the function
    names: ChainMap[str, Any]  # the names in it, innermost scope first
    stem: str = "value"  # names the temporaries of reductions
    declares_sizes: bool = False  # whether a free name is a size
    helpers: int = 0  # calls of helper functions that are being inlined

    def scope(self, **changes: Any) -> Reader:
        return replace(self, names=self.names.new_child(), **changes)

    def expr(self, node: ast.expr) -> Expr:
        with self.source.at(node):
            found = self.value(node)
            if isinstance(found, Buffer):
                raise ProgramError(
                    f"{found.name} is a buffer; index it, as in {found.name}[{', '.join('ijklmnop'[: len(found.shape)]) or '()'}]"
                )
            return as_expr(found)

    def value(self, node: ast.expr) -> Any:
        """An expression, or something that only matters while parsing: a buffer, type, function, tuple or string."""
        with self.source.at(node):
            found = self._value(node)
            return literal(found) if isinstance(found, numbers.Real | np.bool_) else found

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                found.append(self.value(node))
            elif isinstance(items := self.value(node.value), tuple | list):
                found += items
            else:
                raise ProgramError("only a tuple can be unpacked")
        return found

    def _keywords(self, nodes: list[ast.keyword]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for node in nodes:
            value = self.value(node.value)
            if not isinstance(items := {node.arg: value} if node.arg else value, Mapping) or found.keys() & items.keys():
                raise ProgramError("only a dict can be unpacked with **, and it may not repeat a keyword")
            found |= items
        return found

    @recursive
    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._lookup(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self.values(items))
            case ast.Attribute(base, name):
                return self._attribute(self.static(base, keep=Buffer if name in ("shape", "dtype") else ()), name)
            case ast.Subscript(base, inside):
                return self._subscript(self.value(base), inside)
            case ast.BinOp(left, operator, right) if type(operator) in BINARY:
                return op(BINARY[type(operator)], self.expr(left), self.expr(right))
            case ast.UnaryOp(operator, operand):
                return op(UNARY[type(operator)], self.expr(operand)) if type(operator) in UNARY else self.expr(operand)
            case ast.Compare(first, operators, others):
                sides = self.values([first, *others])
                check_size(chain := all_of(map(_compare, operators, sides, sides[1:])))
                return chain
            case ast.BoolOp(operator, operands):
                return self._short_circuit("and" if isinstance(operator, ast.And) else "or", operands)
            case ast.IfExp(test, then, otherwise):
                if is_const(chosen := condition(self.expr(test))):
                    return self.value(then if number(chosen) else otherwise)
                return select(chosen, self._under(chosen, then), self._under(negate(chosen), otherwise))
            case ast.Call():
                return self._call(node)
        raise ProgramError("this kind of expression is not part of the language")

    def _lookup(self, name: str) -> Any:
        if name in self.names:
            return found.value if isinstance(found := self.names[name], Variable) else found
        if self.declares_sizes:
            return self.names.setdefault(name, Size(name))
        if name not in self.outside:
            raise ProgramError(unknown("variable", name, [*self.names, *self.outside]))
        return self.outside[name]

    def static(self, node: ast.expr, keep: Any = ()) -> Any:
        """A function, type or module. A buffer named `range` or `f32` does not hide one, so printed text always parses."""
        if isinstance(node, ast.Name) and node.id in self.outside:
            own = self.names.get(node.id, 0)
            if isinstance(own, int | Value | Variable | Buffer) and not isinstance(own, keep):
                return self.outside[node.id]
        return replace(self, declares_sizes=False).value(node)

    def type(self, node: ast.expr) -> Any:
        with self.source.at(node):
            match node:
                case ast.Constant(str()):
                    return self.type(unquoted(node))
                case ast.Subscript(base, inside) if isinstance(dtype := self.static(base), DType):
                    return self._subscript(dtype, inside)
                case ast.Call(ast.Attribute(base, "with_layout"), [ast.Lambda(arguments, body)], keywords):
                    of, own, inner = self.type(base), [one.arg for one in arguments.args], self.scope(declares_sizes=False)
                    if not isinstance(of, BufferType) or any(one.arg != "pad_value" for one in keywords):
                        raise ProgramError("a layout is written f32[M, N].with_layout(lambda i, j: (j, i), pad_value=0)")
                    inner.names.update({name: Var(name) for name in own})
                    return replace(
                        of, layout=index_map(own, inner.value(body), of, inner.expr(keywords[0].value) if keywords else None)
                    )
                case ast.Call(ast.Attribute(base, "with_layout"), [given], [] | [ast.keyword("pad_value")] as keywords):
                    of, layout = self.type(base), self.static(given)
                    if not isinstance(of, BufferType) or not isinstance(layout, Layout | str):
                        raise ProgramError('a layout is a lambda, a Layout that has a name, or text such as "{1,0:T(8,128)}"')
                    return of.with_layout(
                        layout, replace(self, declares_sizes=False).expr(keywords[0].value) if keywords else None
                    )
            return self.static(node)

    def _attribute(self, base: Any, name: str) -> Any:
        if (
            isinstance(base, Value | int | str | tuple | Form | Function | DType)
            and not hasattr(base, "_fields")
            or name.startswith("__")
        ):
            raise ProgramError(f"there is no attribute {name} here")
        if isinstance(base, Buffer | BufferType) and name not in ("shape", "dtype") or not hasattr(base, name):
            raise ProgramError(unknown("attribute", name, [one for one in dir(base) if not one.startswith("_")]))
        return getattr(base, name)

    def _subscript(self, base: Any, inside: ast.expr) -> Any:
        if any(isinstance(part, ast.Slice) for part in getattr(inside, "elts", [inside])):
            raise ProgramError("slices are not part of the language; write a loop")
        key = self.value(inside)
        if isinstance(base, Buffer | DType):
            return base[tuple(key) if isinstance(key, list) else key]
        if isinstance(base, tuple | list) and isinstance(key, int) and -len(base) <= key < len(base):
            return base[key]
        raise ProgramError("only a buffer can be indexed, or a tuple by a constant; pass an array as an argument")

    def _under(self, test: Expr, node: ast.expr) -> Expr:
        """A reduction in this expression runs only where the test holds."""
        with self.draft.guarded(test):
            return self.expr(node)

    def _short_circuit(self, name: str, operands: list[ast.expr]) -> Expr:
        result = self.expr(operands[0])
        for node in operands[1:]:
            test = condition(result)
            if any(isinstance(part, ast.Call) for part in ast.walk(node)):  # only a call can hold a reduction
                check_size(test)
                other = self._under(test if name == "and" else negate(test), node)
            else:
                other = self.expr(node)
            if dtype_of(result).kind == dtype_of(other).kind == "b":
                result = op(name, result, other)
            else:  # Python gives one of the operands
                result = select(test, other, result) if name == "and" else select(test, result, other)
                check_size(result)
        check_size(result)
        return result

    def callee(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return None
        found = self.static(node.func)
        return KNOWN.get(found, found) if callable(found) and getattr(found, "__hash__", None) else found

    def reduction(self, node: ast.expr) -> tuple[str, reductions.Terms] | None:
        """The reducer and the terms, if this is a reduction."""
        match self.callee(node), node:
            case Form(name), ast.Call(_, [ast.GeneratorExp(term, clauses) | ast.ListComp(term, clauses)], []):
                if (name := {"least": "min", "greatest": "max"}.get(name, name)) in REDUCTIONS:
                    return name, functools.partial(self._terms, term, clauses)
        return None

    @contextmanager
    def _terms(self, term: ast.expr, clauses: list[ast.comprehension], draft: Draft) -> reductions.Opened:
        inner, depth = self.scope(draft=draft), len(draft.loops)
        with ExitStack() as stack:
            for clause in clauses:
                stack.enter_context(inner.loops(clause.target, clause.iter))
                for test in clause.ifs:
                    stack.enter_context(draft.guarded(condition(inner.expr(test))))
            loops: list[Any] = draft.loops[depth:]
            yield inner.expr(term), row_major([Var(loop.var) - loop.start for loop in loops], [loop.extent for loop in loops])

    @contextmanager
    def loops(self, target: ast.expr, over: ast.expr, changing: frozenset[str] = frozenset()) -> Iterator[None]:
        """Opens `for target in over`. A bound that uses a name in `changing` is evaluated first."""
        with self.source.at(over):
            form, targets = self.callee(over), getattr(target, "elts", [target])
            if not isinstance(over, ast.Call) or over.keywords or form not in map(Form, ("range", "grid", *LOOPS)):
                raise ProgramError("a loop runs over range(...) or tir.grid(...)")
            args = [as_expr(one) for one in self.values(over.args)]
            if mentions(over, changing):
                args = [self.draft.let("bound", one) if touched(one) else one for one in args]
            if not all(isinstance(one, ast.Name) for one in targets) or len(targets) != (len(args) if form.name == "grid" else 1):
                raise ProgramError("a loop needs one variable for each extent")
            if form.name != "grid" and not (0 < len(args) < 3 or (len(args) == 3 and isinstance(args[2], int) and args[2])):
                raise ProgramError("a range takes a stop, or a start, a stop and a step; the step is a constant other than 0")
            ranges = (
                [(0, one, 1) for one in args] if form.name == "grid" else [(0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]]
            )
            stack = ExitStack()
            for name, (start, stop, step) in zip(targets, ranges, strict=True):
                kind: Any = form.name if form.name in LOOPS else "serial"
                if step == 1:
                    self.names[name.id] = stack.enter_context(self.draft.loop(name.id, start, stop, kind))
                else:
                    start, stop = (cast(one, index) if dtype_of(one).is_integer else one for one in (start, stop))
                    count = ceil_div(stop - start if step > 0 else start - stop, abs(int(step)))
                    self.names[name.id] = simplify(start + stack.enter_context(self.draft.loop(name.id, 0, count, kind)) * step)
        with stack:
            yield

    def _call(self, node: ast.Call) -> Any:
        if found := self.reduction(node):
            return reductions.evaluate(self.draft, self.stem, *found)
        function = self.callee(node)
        if inspect.isfunction(function):
            return self._inline(function, self.values(node.args), self._keywords(node.keywords))
        match function, [] if node.keywords else self.values(node.args):
            case DType(is_float=True), [str() as text] if text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
                return const(float(text), function)
            case DType(), [value]:
                return function(value)
            case Function(), args if not node.keywords:
                return function(*args)
            case Form("least" | "greatest" as name), [_, _, *_] as args:
                return functools.reduce(Function("minimum" if name == "least" else "maximum"), args)
            case Form("len"), [Buffer(shape=[first, *_])]:
                return first
            case Form(name), _ if name in REDUCTIONS:
                raise ProgramError(
                    f"tir.{name} takes a generator, as in tir.{name}(A[k] for k in range(K)); for two values, see tir.maximum"
                )
        raise ProgramError("this call is not part of the language")

    def _inline(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self.helpers >= MOST_HELPERS:
            raise ProgramError(f"a helper function calls itself, or helpers call one another more than {MOST_HELPERS} deep")
        source, node = from_function(function)
        body: Any = node.body
        if isinstance(node, ast.FunctionDef):
            match node.body[ast.get_docstring(node) is not None :]:
                case [ast.Return(value)] if value is not None:
                    body = value
                case _:
                    raise ProgramError(f"a helper function must be one `return`, and {function.__name__} is not")
        try:
            bound = inspect.signature(function).bind(*args, **keywords)
        except TypeError as error:
            raise ProgramError(f"{function.__name__}: {error}") from None
        bound.apply_defaults()
        check_size(*(one for one in bound.arguments.values() if isinstance(one, Value)))
        names = ChainMap(dict(bound.arguments))
        uses = Counter(part.id for part in ast.walk(body) if isinstance(part, ast.Name))
        for name, given in bound.arguments.items():
            if isinstance(given, Value) and uses[name] > 1:  # each use must see the same rounding
                names[name] = as_stored(given, dtype_of(given))
        return replace(self, source=source, outside=surroundings(function), names=names, helpers=self.helpers + 1).value(body)


def _compare(operator: ast.cmpop, left: Any, right: Any) -> Expr:
    if all(isinstance(side, Value | int) for side in (left, right)) and type(operator) in BINARY:
        return op(BINARY[type(operator)], left, right)
    if isinstance(operator, ast.Eq | ast.Is | ast.NotEq | ast.IsNot) and not any(
        isinstance(side, Buffer) for side in (left, right)
    ):
        if any(isinstance(side, str | DType | None) for side in (left, right)):  # a setting of a family of programs
            return as_expr((left == right) == isinstance(operator, ast.Eq | ast.Is))
    raise ProgramError("only numbers can be compared, with < <= > >= == !=")


def mentions(node: ast.AST, names: frozenset[str]) -> bool:
    return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))
