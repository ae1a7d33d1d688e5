"""Reads a function's statements."""

from __future__ import annotations

import ast
import base64
from collections import ChainMap
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tir.errors import ProgramError
from tir.ir.arith import is_affine
from tir.ir.dtypes import DType, index
from tir.ir.expr import Load, Var, all_of, as_expr, conjuncts, dtype_of, is_const, negate, number
from tir.ir.layouts import BufferType
from tir.ir.limits import check_size
from tir.ir.operators import REDUCERS
from tir.ir.program import Buffer, Program
from tir.ir.stack import recursive
from tir.ir.stmt import BOUND, MOST_STAGES, Axis, Block, For, Unravel
from tir.ir.traversal import variables
from tir.ir.tree import touched
from tir.targets.registry import intrinsic_named
from tir.text import reductions
from tir.text.draft import Draft
from tir.text.language import ANNOTATIONS, Form, sizes
from tir.text.parser.expressions import BINARY, Reader, as_number, mentions
from tir.text.parser.mixed import Number, as_index, for_store, settle
from tir.text.parser.source import Source
from tir.text.parser.variables import Findings, Restart, Unreadable, Variable, Variables


def read_text(
    source: Source, node: ast.FunctionDef, assignments: list[ast.Assign], words: Mapping[str, Any]
) -> Program:
    """A function, after the sizes and constants that stand around it.

    Those are read as its own expressions are.
    """
    outside = dict(words)
    reader = Reader(Draft(node.name), source, outside, ChainMap())
    for assignment in assignments:
        with source.at(assignment):
            source.check_depth(assignment)
            outside |= _settings(reader, assignment)
    return read_function(source, node, outside, None, outside.keys() - words.keys())


def _settings(reader: Reader, assignment: ast.Assign) -> dict[str, Any]:
    match assignment.value:
        case ast.Call(ast.Attribute(ast.Name("tir"), "sizes") | ast.Name("sizes"), args, []):
            value = sizes(*reader.values(args))
        case other:
            value = reader.value(other)
    if reader.draft.body:
        raise ProgramError("a reduction cannot stand outside the function")
    match assignment.targets:
        case [ast.Name(name)]:
            return {name: value}
        case [ast.Tuple(targets) | ast.List(targets)] if isinstance(value, tuple) and len(
            value
        ) == len(targets):
            if all(isinstance(target, ast.Name) for target in targets):
                return dict(zip(map(ast.unparse, targets), value, strict=True))
    raise ProgramError(
        "outside the function, only names can be assigned to, each with a value of its own"
    )


def read_function(
    source: Source,
    node: ast.FunctionDef,
    outside: Mapping[str, Any],
    annotations: Mapping[str, Any] | None,
    settings: Set[str] = frozenset(),
) -> Program:
    """`annotations` are those that Python has evaluated, or None for text, where a free name in a
    type is a size.

    `settings` are the names of `outside` that the text has defined, and so are not free.
    """
    source.check_depth(node)
    findings = Findings()
    while True:
        reader = Reader(Draft(node.name), source, outside, ChainMap(), settings=settings)
        _arguments(reader, node, annotations)
        try:
            Statements(reader, findings).body(node.body)
        except Restart:
            continue
        return reader.draft.finish()


def _arguments(
    reader: Reader, node: ast.FunctionDef, annotations: Mapping[str, Any] | None
) -> None:
    args, params = node.args, {}
    with reader.source.at(node):
        if args.vararg or args.kwarg or args.kwonlyargs or args.defaults:
            raise ProgramError("a program takes plain positional arguments, with no defaults")
    for arg in (*args.posonlyargs, *args.args):
        with reader.source.at(arg):
            if arg.annotation is None:
                raise ProgramError(f"argument {arg.arg} needs a type, such as f32[M, N]")
            of: Any = (annotations or {}).get(arg.arg)
            if not isinstance(of, BufferType | DType):
                of = replace(reader, declares_sizes=annotations is None).type(arg.annotation)
            params[arg.arg] = reader.draft.arg(arg.arg, of)
    reader.names.update(params)


def _assigned(body: list[ast.stmt]) -> frozenset[str]:
    """The names of the buffers and variables that statements change."""
    stores = [
        node
        for stmt in body
        for node in ast.walk(stmt)
        if isinstance(getattr(node, "ctx", None), ast.Store)
    ]
    return frozenset(
        base.id for node in stores if isinstance(base := getattr(node, "value", node), ast.Name)
    )


def _is_replaced(name: str, later: Sequence[ast.stmt]) -> bool:
    """Whether a variable is assigned again before any loop or `if` comes."""
    for stmt in later:
        if not isinstance(stmt, ast.Assign | ast.AugAssign):
            return False
        if name in _assigned([stmt]):
            return True
    return False


def _is_same_variable(one: Any, other: Any) -> bool:
    return isinstance(one, Variable) and isinstance(other, Variable) and one.origin is other.origin


def _is_one_store(body: list[ast.stmt]) -> bool:
    match body:
        case [ast.With(body=inner) | ast.If(body=inner, orelse=[])]:
            return _is_one_store(inner)
        case [ast.Assign([ast.Subscript()], value) | ast.AugAssign(ast.Subscript(), _, value)]:
            return not isinstance(value, ast.Call) or not any(
                isinstance(node, ast.comprehension) for node in ast.walk(value)
            )
    return False


def _elements(of: BufferType | DType, data: Any) -> np.ndarray[Any, Any]:
    """Those of a constant, from an array, from lists of numbers, or from their bytes in base64."""

    def plain(item: Any) -> Any:
        return list(map(plain, item)) if isinstance(item, tuple) else number(item)

    if (
        not isinstance(of, BufferType)
        or of.layout
        or not all(isinstance(extent, int) for extent in of.shape)
    ):
        raise ProgramError(
            "a constant needs a type of fixed shape and no layout, such as f32[2, 3]"
        )
    shape, dtype = tuple(map(int, of.shape)), of.dtype.dtype
    try:
        if isinstance(data, str):
            return np.frombuffer(base64.b64decode(data, validate=True), dtype).reshape(shape)
        return np.broadcast_to(np.asarray(plain(data)), shape).astype(dtype)
    except (ValueError, TypeError, OverflowError, MemoryError, ProgramError) as error:
        raise ProgramError(
            f"these are not the elements of a {of.dtype}{list(shape)}: {error}"
        ) from None


@dataclass(frozen=True)
class Statements:
    reader: Reader
    findings: Findings
    block_name: str | None = None
    other_arm: Mapping[str, Any] = field(
        default_factory=dict
    )  # in an `else`, what the `if` arm has bound

    @property
    def draft(self) -> Draft:
        return self.reader.draft

    @property
    def variables(self) -> Variables:
        return Variables(self.draft, self.findings)

    def scope(self, **changes: Any) -> Statements:
        return replace(self, reader=self.reader.scope(), **changes)

    def body(self, body: list[ast.stmt]) -> None:
        for at, node in enumerate(body):
            with self.reader.source.at(node):
                self._statement(node, body[at + 1 :])

    def _statement(self, node: ast.stmt, later: list[ast.stmt]) -> None:
        reader = self.reader
        match node:
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.For(target, ast.Call() as over, body, []) if reader.callee(over) == Form(
                "unravel"
            ):
                self._unravel(target, over, body)
            case ast.For(target, over, body, []):
                self._loop(target, over, body)
            case ast.If(test, then, otherwise):
                self._branch(test, then, otherwise)
            case ast.With(
                [ast.withitem(ast.Call(_, [name, *no_axes], axes) as call, None)], body
            ) if reader.callee(call) == Form("block"):
                if axes or no_axes:
                    self._bound_block(reader.value(name), axes, body)
                else:
                    replace(self, block_name=reader.value(name)).body(body)
            case ast.Assert(test):
                self.draft.assume(reader.test(test))
            case ast.Expr(ast.Call(_, args, keywords) as call) if (
                form := reader.callee(call)
            ) in map(Form, ANNOTATIONS):
                self._annotate(form.name, reader.values([*args, *(one.value for one in keywords)]))
            case ast.Assign([ast.Name(name)], ast.Call(_, [of, *scope], keywords) as call) if (
                reader.callee(call) == Form("alloc")
            ):
                options = {one.arg or "": reader.value(one.value) for one in keywords}
                if len(scope) > 1 or options.keys() - (
                    {"real", "align", "swizzle"} if scope else {"real", "align", "swizzle", "scope"}
                ):
                    raise ProgramError(
                        "tir.alloc takes a type and a scope, and the keywords real, align and"
                        " swizzle"
                    )
                reader.names[name] = self.draft.alloc(
                    name, reader.type(of), *reader.values(scope), **options
                )
            case ast.Assign([ast.Name(name)], ast.Call(_, [of, data], []) as call) if reader.callee(
                call
            ) == Form("constant"):
                reader.names[name] = self.draft.constant(
                    name, _elements(reader.type(of), reader.value(data))
                )
            case ast.Expr(ast.Call(_, args, []) as call) if reader.callee(call) == Form(
                "assume_finite"
            ):
                self.draft.assume_finite(*reader.values(args))
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                found = [
                    reader.number(value) for value in values
                ]  # all are read before any is written
                found = [
                    self.variables.keep("value", value, one)
                    for value, one in zip(values, found, strict=True)
                ]
                for target, one in zip(targets, found, strict=True):
                    self._assign(target, one)
            case ast.Assign([ast.Tuple(targets)], value) if isinstance(
                shape := reader.value(value), tuple
            ) and len(shape) == len(targets):
                for target, one in zip(targets, shape, strict=True):
                    self._assign(target, as_number(one))
            case ast.Assign([ast.Subscript() as target], value) if reduction := reader.reduction(
                value
            ):
                reductions.assign(self.draft, self._element(target), *reduction, self.block_name)
            case ast.Assign([target], value):
                self._assign(target, self._for(target).number(value), later)
            case ast.AugAssign(target, operator, value) if type(operator) in BINARY:
                operands = reader.number(target), self._for(target).number(value)
                self._assign(target, reader.apply(BINARY[type(operator)], *operands), later)
            case _:
                raise ProgramError("this kind of statement is not part of the language")

    def _for(self, target: ast.expr) -> Reader:
        """A reader that names temporaries after the target."""
        return replace(self.reader, stem=getattr(getattr(target, "value", target), "id", "value"))

    def _element(self, target: ast.expr) -> Load:
        if not isinstance(target, ast.Subscript) or not isinstance(
            self.reader.value(target.value), Buffer
        ):
            raise ProgramError("only a name or an element of a buffer can be assigned to")
        element = self.reader.expr(target)
        assert isinstance(element, Load)
        return element

    def _assign(self, target: ast.expr, value: Number, later: Sequence[ast.stmt] = ()) -> None:
        if not isinstance(target, ast.Name):
            element = self._element(target)
            self.draft.add(self.block_name, element, for_store(value, element.dtype))
            return
        check_size(settle(value))
        names, name = self.reader.names, target.id
        old = names.get(name, self.other_arm.get(name))
        if isinstance(old, Unreadable):
            old = self.other_arm.get(name) if old.hidden is None else old.hidden
        if isinstance(old, Buffer) or not (
            name in names.maps[0] or isinstance(old, Variable | Unreadable | None)
        ):
            raise ProgramError(
                f"{name} cannot be assigned to here"
                + (f"; write {name}[...] = ..." if isinstance(old, Buffer) else "")
            )
        is_ours = name in names.maps[0] and not isinstance(names[name], Unreadable)
        if not isinstance(old, Variable) or (is_ours and old.storage is None):
            names[name] = self.variables.define(name, target, value)
        elif (
            old.storage
            and _is_replaced(name, later)
            and [kind.dtype for kind in self.variables.kinds_of(value)] == [index]
        ):
            # Between `h *= 31` and `h %= M`, a Python int may need more bits than its variable has.
            names[name] = replace(old, value=self.variables.keep(name, target, value))
        else:
            names[name] = self.variables.assign(old, target, value)

    def _loop(self, target: ast.expr, over: ast.expr, body: list[ast.stmt]) -> None:
        inner, own = (
            self.scope(),
            [one.id for one in getattr(target, "elts", [target]) if isinstance(one, ast.Name)],
        )
        bound = inner.reader.names.maps[0]
        taken_over = self.findings.taken_over.setdefault(target, set())
        with inner.reader.loops(target, over, _assigned(body)):
            bound.update(
                {name: self._taken_over(name) for name in taken_over}
            )  # by the iteration before
            inner.body(body)
        left = {
            name for name, one in bound.items() if isinstance(one, Unreadable) and name not in own
        }
        if news := {
            name
            for name in left - taken_over
            if not isinstance(self.reader.names.get(name), Unreadable | None)
        }:
            taken_over |= news
            raise Restart
        self._leave(bound, "loop")
        self.reader.names.update({name: self._taken_over(name) for name in own})

    def _taken_over(self, name: str) -> Unreadable:
        return self._unreadable(
            name,
            f"{name} is the variable of a loop that has ended; use another name for what is read"
            " here",
        )

    def _unreadable(self, name: str, reason: str) -> Unreadable:
        old = self.reader.names.get(name)
        return Unreadable(
            reason,
            (
                old.hidden
                if isinstance(old, Unreadable)
                else old
                if isinstance(old, Variable)
                else None
            ),
        )

    def _leave(self, bound: Mapping[str, Any], statement: str) -> None:
        """Python would keep the names that a loop or an arm has bound.

        They must not fall back on what they hid.
        """
        for name, one in bound.items():
            if isinstance(one, Unreadable):
                self.reader.names[name] = self._unreadable(name, one.reason)
            elif name not in self.reader.names:
                reason = (
                    f"{name} is assigned only inside an earlier {statement}; give it a value before"
                    " that"
                )
                self.reader.names[name] = Unreadable(reason, None)

    @recursive
    def _branch(self, node: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        test = self.reader.test(node)
        if is_const(test) and not isinstance(
            node, ast.Constant
        ):  # a setting; a printed `if False` keeps its block
            self.body(then if number(test) else otherwise)
            return
        if (
            touched(test)
            and mentions(node, _assigned(then + otherwise))
            and (otherwise or not _is_one_store(then))
        ):
            known = [
                one for one in conjuncts(test) if is_affine(one)
            ]  # these stay in sight of the proofs
            test = all_of([*known, self.draft.let("test", test)])
        with self.draft.guarded(test):
            (first := self.scope()).body(then)
        bound = first.reader.names.maps[0]
        with self.draft.guarded(negate(test)):
            (second := self.scope(other_arm={**self.other_arm, **bound})).body(otherwise)
        other = second.reader.names.maps[0]
        both = {name: one for name, one in other.items() if _is_same_variable(one, bound.get(name))}
        self._leave(bound, "`if`")
        self._leave(other, "`if`")
        self.reader.names.update(both)

    def _annotate(self, word: str, args: list[Any]) -> None:
        if not self.draft.loops or not isinstance(loop := self.draft.loops[-1], For):
            raise ProgramError(f"tir.{word} stands in the loop that it speaks of")
        match word, args:
            case "prefetch", [Buffer(name), int() as ahead] if 0 <= ahead < 2**31:
                loop = replace(loop, prefetches=(*loop.prefetches, (name, ahead)))
            case "bind", [str() as axis] if axis in BOUND and loop.kind == "serial":
                loop = replace(loop, kind=axis)
            case "pipeline", [int() as stages] if 0 < stages <= MOST_STAGES:
                loop = replace(loop, stages=stages)
            case "tensorize", [str() as name]:
                loop = replace(loop, intrinsic=intrinsic_named(name).name)
            case _:
                example = {
                    "prefetch": "A, ahead=1",
                    "bind": '"threadIdx.x"',
                    "pipeline": "stages=2",
                    "tensorize": '"mma_f16_nn"',
                }
                raise ProgramError(f"this is written: tir.{word}({example[word]})")
        self.draft.loops[-1] = loop

    def _unravel(self, target: ast.expr, call: ast.Call, body: list[ast.stmt]) -> None:
        match self.reader.values(call.args), getattr(target, "elts", [target]):
            case [[*pieces], [*extents]], targets if (
                pieces
                and all(isinstance(one, Var) for one in pieces)
                and len(extents) == len(targets) > 0
            ):
                if all(isinstance(one, ast.Name) for one in targets) and all(
                    dtype_of(as_expr(one)) is index for one in extents
                ):
                    inner, own = self.scope(), tuple(self.draft.var(one.id) for one in targets)
                    inner.reader.names.update(
                        {one.id: Var(var) for one, var in zip(targets, own, strict=True)}
                    )
                    if len(set(own)) == len(own):
                        with self.draft.open(
                            Unravel(tuple(one.name for one in pieces), own, tuple(extents), ())
                        ):
                            return inner.body(body)
        raise ProgramError("this is written: for i, j in tir.unravel((outer, inner), (M, N))")

    def _bound_block(self, name: Any, keywords: list[ast.keyword], body: list[ast.stmt]) -> None:
        """A block with axes of its own, as a schedule leaves it."""
        axes = tuple(
            Axis(one.arg or "", as_index(self.reader.number(one.value))) for one in keywords
        )
        names = [axis.name for axis in axes]
        if not all(
            dtype_of(axis.value) is index and is_affine(axis.value) for axis in axes
        ) or not self.draft.add_axes(names):
            raise ProgramError("a block's axes need names of their own, and affine values")
        visible = {
            key: one
            for key, one in self.reader.names.items()
            if isinstance(one, Buffer) or not variables(settle(getattr(one, "value", one)))
        }
        inner = replace(
            self,
            reader=replace(
                self.reader,
                draft=self.draft.trial(),
                names=ChainMap({**visible, **{one: Var(one) for one in names}}),
            ),
        )
        reader, when = inner.reader, []
        if len(body) == 1 and isinstance(body[0], ast.If) and not body[0].orelse:
            when, body = [reader.test(body[0].test)], body[0].body
        reducer, over = None, []
        value: Number
        match body:
            case [
                ast.Assign([target], ast.Call(_, [term], [ast.keyword("over", reduced)]) as call)
            ]:
                reducer, value, over = (
                    getattr(reader.callee(call), "name", None),
                    reader.expr(term),
                    reader.values(getattr(reduced, "elts", [reduced])),
                )
                if (
                    reducer not in REDUCERS
                    or not over
                    or not all(isinstance(one, Var) for one in over)
                ):
                    raise ProgramError("this is written: C[i] = tir.sum(term, over=k)")
            case [ast.Assign([target], right)]:
                value = reader.number(right)
            case [ast.AugAssign(target, operator, right)] if type(operator) in BINARY:
                value = reader.apply(
                    BINARY[type(operator)], reader.number(target), reader.number(right)
                )
            case _:
                raise ProgramError("a block with axes of its own holds one assignment")
        element = inner._element(target)
        value = for_store(value, element.dtype)
        if reader.draft.body or (
            reducer
            and (element.dtype.is_half or (reducer in ("any", "all") and element.dtype.kind != "b"))
        ):
            raise ProgramError(
                "a block with axes of its own cannot hold a reduction that needs a temporary"
            )
        check_size(element, value, *when, *(axis.value for axis in axes))
        reduced_axes, where = tuple(one.name for one in over), tuple(self.draft.guards)
        self.draft.body.append(
            Block(
                self.draft.block_name(name, element),
                axes,
                element,
                value,
                reducer,
                reduced_axes,
                where,
                tuple(when),
            )
        )
