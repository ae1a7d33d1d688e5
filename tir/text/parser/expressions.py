"""Reads expressions.

Nothing that the text names is ever run: a helper function is read and inlined.
"""

from __future__ import annotations

import ast
import functools
import inspect
import math
import numbers
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tir.errors import ProgramError, unknown
from tir.ir.arith import ceil_div, row_major, simplify
from tir.ir.dtypes import DType, index, real, truth
from tir.ir.expr import (
    Expr,
    Size,
    Value,
    Var,
    as_expr,
    cast,
    const,
    dtype_of,
    is_const,
    literal,
    negate,
    number,
    op,
)
from tir.ir.layouts import BufferType, index_map
from tir.ir.limits import MOST_HELPERS, check_size
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.tiling import Layout
from tir.text import reductions
from tir.text.draft import Draft
from tir.text.language import LOOPS, REDUCTIONS, WORDS, Form, Function
from tir.text.parser import arithmetic
from tir.text.parser.mixed import (
    Mixed,
    Number,
    as_index,
    convert,
    python_bool,
    rounded_once,
    settle,
    truth_of,
)
from tir.text.parser.source import Source, from_function, surroundings, unquoted
from tir.text.parser.variables import Unreadable, Variable, keep_integer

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
class Reader:
    draft: Draft
    source: Source
    outside: Mapping[str, Any]  # the names around the function
    names: ChainMap[str, Any]  # the names in it, innermost scope first
    stem: str = "value"  # names the temporaries of reductions
    declares_sizes: bool = False  # whether a free name is a size
    settings: Set[str] = frozenset()  # the names of `outside` that are not free even then
    helpers: int = 0  # calls of helper functions that are being inlined

    def scope(self, **changes: Any) -> Reader:
        return replace(self, names=self.names.new_child(), **changes)

    def expr(self, node: ast.expr) -> Expr:
        return settle(self.number(node))

    def test(self, node: ast.expr) -> Expr:
        return truth_of(self.number(node))

    def apply(self, name: str, *operands: Number) -> Number:
        if name == "not":
            return python_bool(op("not", truth_of(operands[0])))
        return arithmetic.apply(name, operands, self.draft.ranges())

    def number(self, node: ast.expr) -> Number:
        with self.source.at(node):
            found = self.value(node)
            if isinstance(found, Buffer):
                raise ProgramError(
                    f"{found.name} is a buffer; index it, as in"
                    f" {found.name}[{', '.join('ijklmnop'[: len(found.shape)]) or '()'}]"
                )
            return as_number(found)

    def value(self, node: ast.expr) -> Any:
        """An expression, or something that only matters while parsing: a buffer, type, function,
        tuple or string.
        """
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
            if (
                not isinstance(items := {node.arg: value} if node.arg else value, Mapping)
                or found.keys() & items.keys()
            ):
                raise ProgramError(
                    "only a dict can be unpacked with **, and it may not repeat a keyword"
                )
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
                return self._attribute(
                    self.static(base, keep=Buffer if name in ("shape", "dtype") else ()), name
                )
            case ast.Subscript(base, inside):
                return self._subscript(self.value(base), inside)
            case ast.BinOp(left, operator, right) if type(operator) in BINARY:
                return self.apply(BINARY[type(operator)], self.number(left), self.number(right))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.number(operand)
            case ast.UnaryOp(operator, operand):
                return self.apply(UNARY[type(operator)], self.number(operand))
            case ast.Compare(first, operators, others):
                sides = self.values([first, *others])
                chain, *rest = map(self._compare, operators, sides, sides[1:])
                for one in rest:
                    chain = arithmetic.short_circuit("and", chain, one, self.draft.ranges())
                    check_size(settle(chain))
                check_size(settle(chain))
                return chain
            case ast.BoolOp(operator, operands):
                return self._short_circuit(
                    "and" if isinstance(operator, ast.And) else "or", operands
                )
            case ast.IfExp(test, then, otherwise):
                if is_const(chosen := self.test(test)):
                    return self.value(then if number(chosen) else otherwise)
                arms = self._under(chosen, then), self._under(negate(chosen), otherwise)
                return arithmetic.conditional(chosen, *arms, self.draft.ranges())
            case ast.Call():
                return self._call(node)
        raise ProgramError("this kind of expression is not part of the language")

    def _lookup(self, name: str) -> Any:
        if name in self.names:
            if isinstance(found := self.names[name], Unreadable):
                raise ProgramError(found.reason)
            return found.value if isinstance(found, Variable) else found
        if self.declares_sizes and name not in self.settings:
            return self.names.setdefault(name, Size(name))
        if name not in self.outside:
            raise ProgramError(unknown("variable", name, [*self.names, *self.outside]))
        return self.outside[name]

    def static(self, node: ast.expr, keep: Any = ()) -> Any:
        """A function, type or module.

        A buffer named `range` or `f32` does not hide one, so printed text always parses.
        """
        if isinstance(node, ast.Name) and node.id in self.outside:
            own = self.names.get(node.id, 0)
            if isinstance(
                own, int | Value | Mixed | Variable | Unreadable | Buffer
            ) and not isinstance(own, keep):
                return self.outside[node.id]
        return replace(self, declares_sizes=False).value(node)

    def type(self, node: ast.expr) -> Any:
        with self.source.at(node):
            match node:
                case ast.Constant(str()):
                    return self.type(unquoted(node))
                case ast.Subscript(base, inside) if isinstance(dtype := self.static(base), DType):
                    return self._subscript(dtype, inside)
                case ast.Call(
                    ast.Attribute(base, "with_layout"), [ast.Lambda(arguments, body)], keywords
                ):
                    of, own, inner = (
                        self.type(base),
                        [one.arg for one in arguments.args],
                        self.scope(declares_sizes=False),
                    )
                    if not isinstance(of, BufferType) or any(
                        one.arg != "pad_value" for one in keywords
                    ):
                        raise ProgramError(
                            "a layout is written f32[M, N].with_layout(lambda i, j: (j, i),"
                            " pad_value=0)"
                        )
                    inner.names.update({name: Var(name) for name in own})
                    return replace(
                        of,
                        layout=index_map(
                            own,
                            _indices(inner.value(body)),
                            of,
                            inner.expr(keywords[0].value) if keywords else None,
                        ),
                    )
                case ast.Call(
                    ast.Attribute(base, "with_layout"),
                    [given],
                    [] | [ast.keyword("pad_value")] as keywords,
                ):
                    of, layout = self.type(base), self.static(given)
                    if not isinstance(of, BufferType) or not isinstance(layout, Layout | str):
                        raise ProgramError(
                            "a layout is a lambda, a Layout that has a name, or text such as"
                            ' "{1,0:T(8,128)}"'
                        )
                    return of.with_layout(
                        layout,
                        (
                            replace(self, declares_sizes=False).expr(keywords[0].value)
                            if keywords
                            else None
                        ),
                    )
            return self.static(node)

    def _attribute(self, base: Any, name: str) -> Any:
        if (
            isinstance(base, Value | Mixed | int | str | tuple | Form | Function | DType)
            and not hasattr(base, "_fields")
            or name.startswith("__")
        ):
            raise ProgramError(f"there is no attribute {name} here")
        if (
            isinstance(base, Buffer | BufferType)
            and name not in ("shape", "dtype")
            or not hasattr(base, name)
        ):
            raise ProgramError(
                unknown("attribute", name, [one for one in dir(base) if not one.startswith("_")])
            )
        return getattr(base, name)

    def _subscript(self, base: Any, inside: ast.expr) -> Any:
        if any(isinstance(part, ast.Slice) for part in getattr(inside, "elts", [inside])):
            raise ProgramError("slices are not part of the language; write a loop")
        key = _indices(self.value(inside))
        if isinstance(base, Buffer | DType):
            return base[key]
        if (
            isinstance(base, tuple | list)
            and isinstance(key, int)
            and -len(base) <= key < len(base)
        ):
            return base[key]
        raise ProgramError(
            "only a buffer can be indexed, or a tuple by a constant; pass an array as an argument"
        )

    def _under(self, test: Expr, node: ast.expr) -> Number:
        """A reduction in this expression runs only where the test holds."""
        with self.draft.guarded(test):
            return self.number(node)

    def _short_circuit(self, name: str, operands: list[ast.expr]) -> Number:
        result = self.number(operands[0])
        for node in operands[1:]:
            test = truth_of(result)
            if any(
                isinstance(part, ast.Call) for part in ast.walk(node)
            ):  # only a call can hold a reduction
                check_size(test)
                other = self._under(test if name == "and" else negate(test), node)
            else:
                other = self.number(node)
            result = arithmetic.short_circuit(name, result, other, self.draft.ranges())
            if dtype_of(settle(result)).kind != "b":  # the first operand then stands in it twice
                check_size(settle(result))
        check_size(settle(result))
        return result

    def _compare(self, operator: ast.cmpop, left: Any, right: Any) -> Number:
        sides = left, right
        if (
            all(isinstance(side, Value | Mixed | int) for side in sides)
            and type(operator) in BINARY
        ):
            return self.apply(BINARY[type(operator)], left, right)
        if isinstance(operator, ast.Eq | ast.Is | ast.NotEq | ast.IsNot) and not any(
            isinstance(side, Buffer) for side in sides
        ):
            if any(
                isinstance(side, str | DType | None) for side in sides
            ):  # a setting of a family of programs
                return as_expr((left == right) == isinstance(operator, ast.Eq | ast.Is))
        raise ProgramError("only numbers can be compared, with < <= > >= == !=")

    def callee(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return None
        found = self.static(node.func)
        return (
            KNOWN.get(found, found)
            if callable(found) and getattr(found, "__hash__", None)
            else found
        )

    def reduction(self, node: ast.expr) -> tuple[str, reductions.Terms] | None:
        """The reducer and the terms, if this is a reduction."""
        match self.callee(node), node:
            case Form(name), ast.Call(
                _, [ast.GeneratorExp(term, clauses) | ast.ListComp(term, clauses)], []
            ):
                if (name := {"least": "min", "greatest": "max"}.get(name, name)) in REDUCTIONS:
                    return name, functools.partial(self._terms, term, clauses)
        return None

    @contextmanager
    def _terms(
        self, term: ast.expr, clauses: list[ast.comprehension], draft: Draft
    ) -> reductions.Opened:
        inner, depth = self.scope(draft=draft), len(draft.loops)
        with ExitStack() as stack:
            for clause in clauses:
                stack.enter_context(inner.loops(clause.target, clause.iter))
                for test in clause.ifs:
                    stack.enter_context(draft.guarded(inner.test(test)))
            loops: list[Any] = draft.loops[depth:]
            yield (
                inner.expr(term),
                row_major(
                    [Var(loop.var) - loop.start for loop in loops], [loop.extent for loop in loops]
                ),
            )

    @contextmanager
    def loops(
        self, target: ast.expr, over: ast.expr, changing: frozenset[str] = frozenset()
    ) -> Iterator[None]:
        """Opens `for target in over`. A bound that uses a name in `changing` is evaluated first."""
        with self.source.at(over):
            form, targets = self.callee(over), getattr(target, "elts", [target])
            if (
                not isinstance(over, ast.Call)
                or over.keywords
                or form not in map(Form, ("range", "grid", *LOOPS))
            ):
                raise ProgramError("a loop runs over range(...) or tir.grid(...)")
            args = [as_index(as_number(one)) for one in self.values(over.args)]
            if mentions(over, changing):
                args = [keep_integer(self.draft, "bound", one) for one in args]
            if not all(isinstance(one, ast.Name) for one in targets) or len(targets) != (
                len(args) if form.name == "grid" else 1
            ):
                raise ProgramError("a loop needs one variable for each extent")
            if form.name != "grid" and not (
                0 < len(args) < 3 or (len(args) == 3 and isinstance(args[2], int) and args[2])
            ):
                raise ProgramError(
                    "a range takes a stop, or a start, a stop and a step; the step is a constant"
                    " other than 0"
                )
            ranges = (
                [(0, one, 1) for one in args]
                if form.name == "grid"
                else [(0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]]
            )
            stack = ExitStack()
            for name, (start, stop, step) in zip(targets, ranges, strict=True):
                kind: Any = form.name if form.name in LOOPS else "serial"
                if step == 1:
                    self.names[name.id] = stack.enter_context(
                        self.draft.loop(name.id, start, stop, kind)
                    )
                else:
                    start, stop = (
                        cast(one, index) if dtype_of(one).is_integer else one
                        for one in (start, stop)
                    )
                    count = ceil_div(stop - start if step > 0 else start - stop, abs(int(step)))
                    self.names[name.id] = simplify(
                        start + stack.enter_context(self.draft.loop(name.id, 0, count, kind)) * step
                    )
        with stack:
            yield

    def _call(self, node: ast.Call) -> Any:
        if found := self.reduction(node):
            total = reductions.evaluate(self.draft, self.stem, *found)
            return python_bool(total) if found[0] in ("any", "all") else total
        function = self.callee(node)
        if inspect.isfunction(function):
            return self._inline(function, self.values(node.args), self._keywords(node.keywords))
        match function, [] if node.keywords else self.values(node.args):
            case DType(is_float=True), [str() as text] if text.lower().lstrip("+-") in (
                "inf",
                "infinity",
                "nan",
            ):
                return const(float(text), function)
            case DType(), [value]:
                return convert(as_number(value), function)
            case Function(name), args if not node.keywords:
                function.check_count(args)
                return self.apply(name, *map(as_number, args))
            case Form("least" | "greatest" as name), [_, _, *_] as args:
                best, *others = map(as_number, args)
                for other in others:
                    best = arithmetic.extreme(
                        "minimum" if name == "least" else "maximum",
                        best,
                        other,
                        self.draft.ranges(),
                    )
                return best
            case Form("len"), [Buffer(shape=[first, *_])]:
                return first
            case Form(name), _ if name in REDUCTIONS:
                raise ProgramError(
                    f"tir.{name} takes a generator, as in tir.{name}(A[k] for k in range(K)); for"
                    " two values, see tir.maximum"
                )
        raise ProgramError("this call is not part of the language")

    def _inline(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self.helpers >= MOST_HELPERS:
            raise ProgramError(
                "a helper function calls itself, or helpers call one another more than"
                f" {MOST_HELPERS} deep"
            )
        source, node = from_function(function)
        body: Any = node.body
        if isinstance(node, ast.FunctionDef):
            match node.body[ast.get_docstring(node) is not None :]:
                case [ast.Return(value)] if value is not None:
                    body = value
                case _:
                    raise ProgramError(
                        f"a helper function must be one `return`, and {function.__name__} is not"
                    )
        try:
            bound = inspect.signature(function).bind(*args, **keywords)
        except TypeError as error:
            raise ProgramError(f"{function.__name__}: {error}") from None
        bound.apply_defaults()
        check_size(
            *(settle(one) for one in bound.arguments.values() if isinstance(one, Value | Mixed))
        )
        names = ChainMap(dict(bound.arguments))
        uses = Counter(part.id for part in ast.walk(body) if isinstance(part, ast.Name))
        for name, given in bound.arguments.items():
            if (
                isinstance(given, Value | Mixed) and uses[name] > 1
            ):  # each use must see the same rounding
                names[name] = rounded_once(given)
        return replace(
            self,
            source=source,
            outside=surroundings(function),
            names=names,
            helpers=self.helpers + 1,
        ).value(body)


def as_number(found: Any) -> Number:
    return found if isinstance(found, Mixed) else as_expr(found)


def _indices(found: Any) -> Any:
    """One index or several, where only integers will do."""
    if isinstance(found, tuple | list):
        return tuple(map(_indices, found))
    return as_index(found) if isinstance(found, Mixed) else found


def mentions(node: ast.AST, names: frozenset[str]) -> bool:
    return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))
