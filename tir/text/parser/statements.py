"""Reads a function's statements."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tir.errors import ProgramError
from tir.ir.dtypes import index
from tir.ir.expr import is_const, negate, number
from tir.ir.limits import check_size
from tir.ir.program import Buffer
from tir.ir.stack import recursive
from tir.ir.tree import touched
from tir.text import reductions
from tir.text.draft import Checkpoint, Draft
from tir.text.language import ANNOTATIONS
from tir.text.parser import scheduled
from tir.text.parser.declarations import read_alloc, read_constant
from tir.text.parser.expressions import BINARY, Reader, as_number
from tir.text.parser.findings import Findings, Restart
from tir.text.parser.mixed import Number, for_store, settle
from tir.text.parser.syntax import (
    assigned_names,
    is_one_store,
    items_of,
    mentions,
    short_lived_assignments,
    starts_after,
    stored_name,
)
from tir.text.parser.variables import Unreadable, Variable, Variables

NOT_A_STATEMENT = "this kind of statement is not part of the language"


@dataclass(frozen=True)
class Statements:
    """Reads the statements of one scope: a function's body, a loop's, or an arm of an `if`."""

    reader: Reader
    findings: Findings
    block_name: str | None = None  # from a `with tir.block(name)` around them
    other_arm: Mapping[str, Any] = field(default_factory=dict)  # in an `else`, what the `if` bound

    @property
    def draft(self) -> Draft:
        return self.reader.draft

    @property
    def variables(self) -> Variables:
        return Variables(self.draft, self.findings)

    @property
    def own_names(self) -> Mapping[str, Any]:
        """What this scope itself has bound."""
        return self.reader.names.maps[0]

    def scope(self, **changes: Any) -> Statements:
        return replace(self, reader=self.reader.scope(), **changes)

    def _bind(self, name: str, meaning: Any) -> None:
        """Goes through the draft's journal, so that a restart takes the binding back too."""
        self.draft.journal.set(self.reader.names.maps[0], name, meaning)

    def body(self, body: list[ast.stmt]) -> None:
        """Reads statements. A `Restart` goes back only as far as the one that holds its cause."""
        short_lived = short_lived_assignments(body)
        checkpoints: list[Checkpoint] = []  # one from before each statement that has been begun
        while len(checkpoints) < len(body):
            node = body[len(checkpoints)]
            checkpoints.append(self.draft.checkpoint())
            try:
                with self.reader.source.at(node):
                    self._statement(node, is_short_lived=node in short_lived)
            except Restart as restart:
                if starts_after(body[0], restart.cause):
                    raise
                while starts_after(body[len(checkpoints) - 1], restart.cause):
                    checkpoints.pop()
                self.draft.restore(checkpoints.pop())

    def _statement(self, node: ast.stmt, is_short_lived: bool) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant(str())):
                pass
            case ast.For(target, ast.Call() as over, body, []) if self._is_call(over, "unravel"):
                inner = self.scope()
                with scheduled.open_unravel(inner.reader, target, over):
                    inner.body(body)
            case ast.For(target, over, body, []):
                self._loop(target, over, body)
            case ast.If(test, then, otherwise):
                self._branch(test, then, otherwise)
            case ast.With([ast.withitem(ast.Call(args=[_, *_]) as call, None)], body):
                self._block(call, body)
            case ast.Assert(test):
                self.draft.assume(self.reader.test(test))
            case ast.Expr(ast.Call() as call):
                self._directive(call)
            case ast.Assign([target], value):
                self._assignment(target, value, is_short_lived)
            case ast.AugAssign(target, operator, value) if type(operator) in BINARY:
                operands = self.reader.number(target), self._reader_for(target).number(value)
                updated = self.reader.apply(BINARY[type(operator)], *operands)
                self._assign(target, updated, is_short_lived)
            case _:
                raise ProgramError(NOT_A_STATEMENT)

    def _is_call(self, node: ast.expr, form: str) -> bool:
        return self.reader.form(node) == form

    def _block(self, call: ast.Call, body: list[ast.stmt]) -> None:
        """`with tir.block(name)` names the blocks in it.

        More arguments are a block's own axes: keywords, or `()` if it has none.
        """
        if not self._is_call(call, "block"):
            raise ProgramError(NOT_A_STATEMENT)
        name = self.reader.value(call.args[0])
        if call.keywords or len(call.args) > 1:
            scheduled.add_block_with_axes(self.reader, name, call.keywords, body)
        else:
            replace(self, block_name=name).body(body)

    def _directive(self, call: ast.Call) -> None:
        """A call that is a whole statement."""
        form = self.reader.form(call)
        if form is not None and form in ANNOTATIONS:
            args = [*call.args, *(keyword.value for keyword in call.keywords)]
            scheduled.annotate_loop(self.draft, form, self.reader.values(args))
        elif form == "assume_finite" and not call.keywords:
            self.draft.assume_finite(*self.reader.values(call.args))
        else:
            raise ProgramError(NOT_A_STATEMENT)

    # Assignments

    def _assignment(self, target: ast.expr, value: ast.expr, is_short_lived: bool) -> None:
        reader = self.reader
        match target, value:
            case ast.Name(name), ast.Call(args=[_, *_]) as call if self._is_call(call, "alloc"):
                self._bind(name, read_alloc(reader, name, call))
            case ast.Name(name), ast.Call(_, [of, data], []) if self._is_call(value, "constant"):
                self._bind(name, read_constant(reader, name, of, data))
            case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
                self._assign_at_once(targets, values)
            case ast.Tuple(targets), _ if _is_tuple_of(len(targets), items := reader.value(value)):
                for one, item in zip(targets, items, strict=True):
                    self._assign(one, as_number(item))
            case ast.Subscript(), _ if reduction := reader.reduction(value):
                reducer, terms = reduction
                element = reader.element(target)
                reductions.assign(self.draft, element, reducer, terms, self.block_name)
            case _:
                self._assign(target, self._reader_for(target).number(value), is_short_lived)

    def _assign_at_once(self, targets: list[ast.expr], nodes: list[ast.expr]) -> None:
        """`a, b = b, a`: all values are read before any target is written."""
        values = [self.reader.number(node) for node in nodes]
        kept = [
            self.variables.keep("value", node, value)
            for node, value in zip(nodes, values, strict=True)
        ]
        for target, value in zip(targets, kept, strict=True):
            self._assign(target, value)

    def _reader_for(self, target: ast.expr) -> Reader:
        """A reader that names temporaries after the target."""
        return replace(self.reader, stem=stored_name(target) or "value")

    def _assign(self, target: ast.expr, value: Number, is_short_lived: bool = False) -> None:
        if isinstance(target, ast.Name):
            check_size(settle(value))
            self._bind(target.id, self._assigned_variable(target, value, is_short_lived))
        else:
            element = self.reader.element(target)
            self.draft.add(self.block_name, element, for_store(value, element.dtype))

    def _assigned_variable(self, target: ast.Name, value: Number, is_short_lived: bool) -> Variable:
        name = target.id
        old = self._last_meaning(name)
        if isinstance(old, Buffer):
            raise ProgramError(f"{name} cannot be assigned to here; write {name}[...] = ...")
        if name not in self.own_names and not isinstance(old, Variable | Unreadable | None):
            raise ProgramError(f"{name} cannot be assigned to here")
        is_local = name in self.own_names and not isinstance(self.own_names[name], Unreadable)
        if not isinstance(old, Variable) or (is_local and old.storage is None):
            return self.variables.define(name, target, value)
        if old.storage and is_short_lived and self._is_python_int(value):
            # Between `h *= 31` and `h %= M`, a Python int may need more bits than its variable has.
            return replace(old, value=self.variables.keep(name, target, value))
        return self.variables.assign(old, target, value)

    def _last_meaning(self, name: str) -> Any:
        """What an assignment to a name replaces. Both arms of an `if` assign to one variable."""
        in_other_arm = self.other_arm.get(name)
        meaning = self.reader.names.get(name, in_other_arm)
        if not isinstance(meaning, Unreadable):
            return meaning
        return in_other_arm if meaning.hidden is None else meaning.hidden

    def _is_python_int(self, value: Number) -> bool:
        return [kind.dtype for kind in self.variables.kinds_of(value)] == [index]

    # Loops and branches. In Python the names that they bind outlive them; here they are unreadable.

    def _loop(self, target: ast.expr, over: ast.expr, body: list[ast.stmt]) -> None:
        loop_names = [item.id for item in items_of(target) if isinstance(item, ast.Name)]
        # If a loop in the body takes over an outer name, that is lost from the second iteration on.
        taken_over = self.findings.taken_over.setdefault(target, set())
        inner = self.scope()
        with inner.reader.loops(target, over, changing=assigned_names(body)):
            for name in taken_over:
                inner._bind(name, self._ended_loop_variable(name))
            inner.body(body)
        newly_taken_over = {
            name
            for name, meaning in inner.own_names.items()
            if isinstance(meaning, Unreadable) and self._is_readable(name)
        }.difference(loop_names, taken_over)
        if newly_taken_over:
            taken_over |= newly_taken_over
            raise Restart(target)
        self._leave(inner, "loop")
        for name in loop_names:
            self._bind(name, self._ended_loop_variable(name))

    @recursive
    def _branch(self, node: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        test = self.reader.test(node)
        # A test of settings chooses an arm now. A literal `if False` is how a block that never runs
        # is printed, and keeps that block.
        if is_const(test) and not isinstance(node, ast.Constant):
            self.body(then if number(test) else otherwise)
            return
        may_change = touched(test) and mentions(node, assigned_names(then + otherwise))
        if may_change and (otherwise or not is_one_store(then)):
            test = self.draft.frozen_test(test)

        first = self.scope()
        with self.draft.guarded(test):
            first.body(then)
        second = self.scope(other_arm={**self.other_arm, **first.own_names})
        with self.draft.guarded(negate(test)):
            second.body(otherwise)

        self._leave(first, "`if`")
        self._leave(second, "`if`")
        for name, meaning in second.own_names.items():
            if _is_same_variable(meaning, first.own_names.get(name)):
                self._bind(name, meaning)

    def _leave(self, inner: Statements, statement: str) -> None:
        """Keeps the names of a scope that has ended from falling back on what they hid."""
        for name, meaning in inner.own_names.items():
            if isinstance(meaning, Unreadable):
                self._bind(name, self._unreadable(name, meaning.reason))
            elif name not in self.reader.names:
                reason = (
                    f"{name} is assigned only inside an earlier {statement}; give it a value before"
                    " that"
                )
                self._bind(name, Unreadable(reason, hidden=None))

    def _is_readable(self, name: str) -> bool:
        return not isinstance(self.reader.names.get(name), Unreadable | None)

    def _ended_loop_variable(self, name: str) -> Unreadable:
        reason = (
            f"{name} is the variable of a loop that has ended; use another name for what is read"
            " here"
        )
        return self._unreadable(name, reason)

    def _unreadable(self, name: str, reason: str) -> Unreadable:
        old = self.reader.names.get(name)
        if isinstance(old, Unreadable):
            return Unreadable(reason, old.hidden)
        return Unreadable(reason, old if isinstance(old, Variable) else None)


def _is_tuple_of(length: int, value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == length


def _is_same_variable(one: Any, other: Any) -> bool:
    return isinstance(one, Variable) and isinstance(other, Variable) and one.origin is other.origin
