"""Reads expressions.

Nothing that the text names is ever run: a helper function is read and inlined.
"""

from __future__ import annotations

import ast
import functools
import inspect
import numbers
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from tir.errors import ProgramError, unknown
from tir.ir.arith import row_major
from tir.ir.dtypes import DType, index, real, truth
from tir.ir.expr import (
    Expr,
    Load,
    Size,
    Value,
    Var,
    as_expr,
    const,
    dtype_of,
    is_const,
    literal,
    negate,
    number,
    op,
)
from tir.ir.layouts import BufferType
from tir.ir.limits import MOST_HELPERS, check_size
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.stmt import For
from tir.text import reductions
from tir.text.draft import Draft
from tir.text.language import NAMESAKES, REDUCTIONS, BitCast, Form, Function
from tir.text.parser import arithmetic
from tir.text.parser.loops import LOOP_FORMS, open_range, ranges_of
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
from tir.text.parser.source import Source, from_function, surroundings
from tir.text.parser.syntax import holds, items_of, mentions, names_in, plain_names
from tir.text.parser.variables import Unreadable, Variable, keep_integer

BINARY = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
UNARY = {ast.USub: "neg", ast.Invert: "~", ast.Not: "not"}
BUFFER_ATTRIBUTES = ("shape", "dtype")


# Python's and NumPy's own functions that have a plain meaning here.
KNOWN: dict[Any, Any] = {
    range: Form("range"),
    len: Form("len"),
    int: index,
    float: real,
    bool: truth,
    min: Form("least"),
    max: Form("greatest"),
    sum: Form("sum"),
    any: Form("any"),
    all: Form("all"),
    **NAMESAKES,
}
# What Python's `min` and `max` are of a generator, and of several numbers.
BUILTIN_REDUCERS = {"least": "min", "greatest": "max"}
BUILTIN_EXTREMES = {"least": "minimum", "greatest": "maximum"}


@dataclass(frozen=True)
class Reader:
    """Reads the expressions of one scope. A reduction among them adds blocks to the draft."""

    draft: Draft
    source: Source
    outside: Mapping[str, Any]  # the names around the function
    names: ChainMap[str, Any]  # the names in it, innermost scope first
    stem: str = "value"  # names the temporaries of reductions
    declares_sizes: bool = False  # whether a name that is not in `names` is a new size
    settings: Set[str] = frozenset()  # the names of `outside` that are not new sizes even then
    helper_depth: int = 0  # how many calls of helper functions are being inlined

    def scope(self, **changes: Any) -> Reader:
        return replace(self, names=self.names.new_child(), **changes)

    def value(self, node: ast.expr) -> Any:
        """A number, or what matters only to the parser: a buffer, type, function, tuple or text."""
        with self.source.at(node):
            found = self._value(node)
            return literal(found) if isinstance(found, numbers.Real | np.bool_) else found

    def number(self, node: ast.expr) -> Number:
        with self.source.at(node):
            found = self.value(node)
            if isinstance(found, Buffer):
                indices = ", ".join("ijklmnop"[: len(found.shape)]) or "()"
                raise ProgramError(
                    f"{found.name} is a buffer; index it, as in {found.name}[{indices}]"
                )
            return as_number(found)

    def expr(self, node: ast.expr) -> Expr:
        return settle(self.number(node))

    def test(self, node: ast.expr) -> Expr:
        return truth_of(self.number(node))

    def element(self, target: ast.expr) -> Load:
        """The element of a buffer that an assignment stores to."""
        is_buffer = isinstance(target, ast.Subscript) and isinstance(
            self.value(target.value), Buffer
        )
        if not is_buffer:
            raise ProgramError("only a name or an element of a buffer can be assigned to")
        element = self.expr(target)
        assert isinstance(element, Load)
        return element

    def values(self, nodes: list[ast.expr]) -> list[Any]:
        """The items of a tuple, or the arguments of a call. Each `*items` is unpacked."""
        found: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = self.value(node.value)
                if not isinstance(items, tuple | list):
                    raise ProgramError("only a tuple can be unpacked")
                found += items
            else:
                found.append(self.value(node))
        return found

    def _keywords(self, nodes: list[ast.keyword]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for node in nodes:
            value = self.value(node.value)
            items = {node.arg: value} if node.arg else value
            if not isinstance(items, Mapping) or found.keys() & items.keys():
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
                return _attribute(self.static(base, may_be_buffer=name in BUFFER_ATTRIBUTES), name)
            case ast.Subscript(base, inside):
                return self.subscript(self.value(base), inside)
            case ast.BinOp(left, operator, right) if type(operator) in BINARY:
                return self.apply(BINARY[type(operator)], self.number(left), self.number(right))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.number(operand)
            case ast.UnaryOp(operator, operand):
                return self.apply(UNARY[type(operator)], self.number(operand))
            case ast.Compare(first, operators, others):
                return self._comparisons(operators, self.values([first, *others]))
            case ast.BoolOp(ast.And(), operands):
                return self._short_circuit("and", operands)
            case ast.BoolOp(ast.Or(), operands):
                return self._short_circuit("or", operands)
            case ast.IfExp(test, then, otherwise):
                return self._conditional(self.test(test), then, otherwise)
            case ast.Call():
                return self._call(node)
        raise ProgramError("this kind of expression is not part of the language")

    # Names and subscripts

    def _lookup(self, name: str) -> Any:
        if name in self.names:
            meaning = self.names[name]
            if isinstance(meaning, Unreadable):
                raise ProgramError(meaning.reason)
            return meaning.value if isinstance(meaning, Variable) else meaning
        if self.declares_sizes and name not in self.settings:
            return self.names.setdefault(name, Size(name))
        if name not in self.outside:
            raise ProgramError(unknown("variable", name, [*self.names, *self.outside]))
        return self.outside[name]

    def static(self, node: ast.expr, may_be_buffer: bool = False) -> Any:
        """A function, type or module.

        A buffer or a number named `range` or `f32` hides neither, so printed text always parses.
        """
        if isinstance(node, ast.Name) and node.id in self.outside:
            if node.id not in self.names:
                return self.outside[node.id]
            meaning = self.names[node.id]
            is_number = isinstance(meaning, int | Value | Mixed | Variable | Unreadable)
            if is_number or (isinstance(meaning, Buffer) and not may_be_buffer):
                return self.outside[node.id]
        return replace(self, declares_sizes=False).value(node)

    def subscript(self, base: Any, inside: ast.expr) -> Any:
        """An element of a buffer, a buffer's type, or an item of a tuple."""
        if any(isinstance(part, ast.Slice) for part in items_of(inside)):
            raise ProgramError("slices are not part of the language; write a loop")
        key = as_indices(self.value(inside))
        if isinstance(base, Buffer | DType):
            return base[key]
        if isinstance(base, tuple | list) and isinstance(key, int):
            if -len(base) <= key < len(base):
                return base[key]
        raise ProgramError(
            "only a buffer can be indexed, or a tuple by a constant; pass an array as an argument"
        )

    # Operators

    def apply(self, name: str, *operands: Number) -> Number:
        if name == "not":
            return python_bool(op("not", truth_of(operands[0])))
        return arithmetic.apply(name, operands, self.draft.ranges())

    def _number_under(self, test: Expr, node: ast.expr) -> Number:
        """A reduction in this expression runs only where the test holds."""
        with self.draft.guarded(test):
            return self.number(node)

    def _conditional(self, test: Expr, then: ast.expr, otherwise: ast.expr) -> Any:
        if is_const(test):
            return self.value(then if number(test) else otherwise)
        if_true = self._number_under(test, then)
        if_false = self._number_under(negate(test), otherwise)
        return arithmetic.conditional(test, if_true, if_false, self.draft.ranges())

    def _short_circuit(self, name: str, operands: list[ast.expr]) -> Number:
        result = self.number(operands[0])
        for node in operands[1:]:
            test = truth_of(result)
            if holds(node, ast.Call):  # only a call can hold a reduction
                check_size(test)
                other = self._number_under(test if name == "and" else negate(test), node)
            else:
                other = self.number(node)
            result = arithmetic.short_circuit(name, result, other, self.draft.ranges())
            if dtype_of(settle(result)).kind != "b":
                # The first operand then stands in it twice, so it doubles at every step.
                check_size(settle(result))
        check_size(settle(result))
        return result

    def _comparisons(self, operators: list[ast.cmpop], sides: list[Any]) -> Number:
        """A chain, such as `0 <= i < N`."""
        chain, *links = map(self._comparison, operators, sides, sides[1:])
        for link in links:
            chain = arithmetic.short_circuit("and", chain, link, self.draft.ranges())
            check_size(settle(chain))
        check_size(settle(chain))
        return chain

    def _comparison(self, operator: ast.cmpop, left: Any, right: Any) -> Number:
        sides = left, right
        are_numbers = all(isinstance(side, Value | Mixed | int) for side in sides)
        if are_numbers and type(operator) in BINARY:
            return self.apply(BINARY[type(operator)], left, right)
        # A family of programs may test its settings, as in `activation == "relu"`.
        has_setting = any(isinstance(side, str | DType | None) for side in sides)
        if has_setting and not any(isinstance(side, Buffer) for side in sides):
            if isinstance(operator, ast.Eq | ast.Is):
                return as_expr(left == right)
            if isinstance(operator, ast.NotEq | ast.IsNot):
                return as_expr(left != right)
        raise ProgramError("only numbers can be compared, with < <= > >= == !=")

    # Loops and reductions

    @contextmanager
    def loops(
        self, target: ast.expr, over: ast.expr, changing: Set[str] = frozenset()
    ) -> Iterator[None]:
        """Opens `for target in over`, and binds its names in this reader.

        If the bounds use a name in `changing`, they are evaluated first, as Python does.
        """
        with ExitStack() as stack:
            with self.source.at(over):
                form = self.form(over)
                if not isinstance(over, ast.Call) or over.keywords or form not in LOOP_FORMS:
                    raise ProgramError("a loop runs over range(...) or tir.grid(...)")
                args = [as_index(as_number(arg)) for arg in self.values(over.args)]
                if mentions(over, changing):
                    args = [keep_integer(self.draft, "bound", arg) for arg in args]
                for loop in ranges_of(form, plain_names(items_of(target)), args):
                    self.names[loop.name] = stack.enter_context(open_range(self.draft, loop))
            yield

    def reduction(self, node: ast.expr) -> tuple[str, reductions.Terms] | None:
        """The reducer and the terms, if this is a reduction."""
        match self.callee(node), node:
            case Form(name), ast.Call(_, [ast.GeneratorExp() | ast.ListComp() as generator], []):
                reducer = BUILTIN_REDUCERS.get(name, name)
                if reducer in REDUCTIONS:
                    terms = functools.partial(self._terms, generator.elt, generator.generators)
                    return reducer, terms
        return None

    @contextmanager
    def _terms(self, term: ast.expr, clauses: list[ast.comprehension]) -> Iterator[reductions.Term]:
        inner = self.scope()
        depth = len(self.draft.loops)
        with ExitStack() as stack:
            for clause in clauses:
                stack.enter_context(inner.loops(clause.target, clause.iter))
                for test in clause.ifs:
                    stack.enter_context(self.draft.guarded(inner.test(test)))
            value = inner.expr(term)
            loops = [loop for loop in self.draft.loops[depth:] if isinstance(loop, For)]
            counters = [Var(loop.var) - loop.start for loop in loops]
            yield reductions.Term(value, row_major(counters, [loop.extent for loop in loops]))

    # Calls

    def callee(self, node: ast.expr) -> Any:
        """What a call calls, or None for any other expression."""
        if not isinstance(node, ast.Call):
            return None
        found = self.static(node.func)
        is_hashable = getattr(found, "__hash__", None) is not None
        return KNOWN.get(found, found) if callable(found) and is_hashable else found

    def form(self, node: ast.expr) -> str | None:
        """The name of the `Form` that an expression calls, if it calls one."""
        callee = self.callee(node)
        return callee.name if isinstance(callee, Form) else None

    def _call(self, node: ast.Call) -> Any:
        if reduction := self.reduction(node):
            reducer, terms = reduction
            total = reductions.evaluate(self.draft, self.stem, reducer, terms)
            return python_bool(total) if reducer in ("any", "all") else total
        function = self.callee(node)
        if inspect.isfunction(function):
            return self._inline(function, self.values(node.args), self._keywords(node.keywords))
        # Only helper functions take keywords.
        args = [] if node.keywords else self.values(node.args)
        match function, args:
            case DType(is_float=True), [str() as text] if _spells_inf_or_nan(text):
                return const(float(text), function)
            case DType(), [value]:
                return convert(as_number(value), function)
            case BitCast(), _ if not node.keywords:
                value, dtype = function.operands(args)
                return arithmetic.reinterpret(as_number(value), dtype)
            case Function(name), _ if not node.keywords:
                function.check_count(args)
                return self.apply(name, *map(as_number, args))
            case Form(name), [_, _, *_] if name in BUILTIN_EXTREMES:
                best, *others = map(as_number, args)
                ranges = self.draft.ranges()
                for other in others:
                    best = arithmetic.extreme(BUILTIN_EXTREMES[name], best, other, ranges)
                return best
            case Form("len"), [Buffer(shape=[first, *_])]:
                return first
            case Form(name), _ if name in REDUCTIONS:
                raise ProgramError(
                    f"tir.{name} takes a generator, as in tir.{name}(A[k] for k in range(K)); for"
                    " two values, see tir.maximum"
                )
        raise ProgramError("this call is not part of the language")

    def _inline(self, helper: FunctionType, args: list[Any], keywords: dict[str, Any]) -> Any:
        if self.helper_depth >= MOST_HELPERS:
            raise ProgramError(
                "a helper function calls itself, or helpers call one another more than"
                f" {MOST_HELPERS} deep"
            )
        source, node = from_function(helper)
        result = _returned_expression(node, helper.__name__)
        arguments = _bound_arguments(helper, args, keywords)
        given_numbers = {
            name: given for name, given in arguments.items() if isinstance(given, Value | Mixed)
        }
        check_size(*map(settle, given_numbers.values()))
        uses = Counter(names_in(result))
        for name, given in given_numbers.items():
            if uses[name] > 1:  # each use must see the same rounding
                arguments[name] = rounded_once(given)
        inner = replace(
            self,
            source=source,
            outside=surroundings(helper),
            names=ChainMap(arguments),
            helper_depth=self.helper_depth + 1,
        )
        return inner.value(result)


def as_number(found: Any) -> Number:
    return found if isinstance(found, Mixed) else as_expr(found)


def as_indices(found: Any) -> Any:
    """One index or several, where only integers will do."""
    if isinstance(found, tuple | list):
        return tuple(map(as_indices, found))
    return as_index(found) if isinstance(found, Mixed) else found


def _attribute(base: Any, name: str) -> Any:
    """Text reads the attributes of modules and of the user's objects, but not the parser's own."""
    is_internal = isinstance(
        base, Value | Mixed | int | str | tuple | Form | Function | BitCast | DType
    )
    is_named_tuple = hasattr(base, "_fields")
    if (is_internal and not is_named_tuple) or name.startswith("__"):
        raise ProgramError(f"there is no attribute {name} here")
    is_hidden = isinstance(base, Buffer | BufferType) and name not in BUFFER_ATTRIBUTES
    if is_hidden or not hasattr(base, name):
        public = [attribute for attribute in dir(base) if not attribute.startswith("_")]
        raise ProgramError(unknown("attribute", name, public))
    return getattr(base, name)


def _spells_inf_or_nan(text: str) -> bool:
    return text.lower().lstrip("+-") in ("inf", "infinity", "nan")


def _returned_expression(helper: ast.FunctionDef | ast.Lambda, name: str) -> ast.expr:
    if isinstance(helper, ast.Lambda):
        return helper.body
    body = helper.body if ast.get_docstring(helper) is None else helper.body[1:]
    match body:
        case [ast.Return(value)] if value is not None:
            return value
    raise ProgramError(f"a helper function must be one `return`, and {name} is not")


def _bound_arguments(
    helper: FunctionType, args: list[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = inspect.signature(helper).bind(*args, **keywords)
    except TypeError as error:
        raise ProgramError(f"{helper.__name__}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)
