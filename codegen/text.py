"""Lowered programs as text, for whoever works on a pass. No parser reads it back."""

from dataclasses import fields, replace
from typing import Any

from tir.codegen.nodes import Alloc, Call, If, Inline, Let, Store
from tir.ir import printer
from tir.ir.expr import Expr, Var
from tir.ir.nodes import Stmt
from tir.ir.operators import REDUCERS
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import rewrite


def lowered_text(program: Program) -> str:
    """The body of a program, at any point of lowering for C or CUDA."""
    return "\n".join(_lines(rewrite(program.body, _spelled_out, Inline)))


def _spelled_out(inline: Inline) -> Var:
    """The printer knows no `Inline`, but prints a variable's name as it is."""
    return Var(inline.template.format(*inline.args))


def _lines(body: Body) -> list[str]:
    return [line for stmt in body for line in _statement(stmt)]


def _suite(head: str, body: Body) -> list[str]:
    return [f"{head}:", *(f"    {line}" for line in _lines(body))]


def _statement(stmt: Stmt) -> list[str]:
    match stmt:
        case Block():
            return printer.statement(stmt).splitlines()
        case For(var, start, stop, body, kind):
            bounds = str(stop) if start == 0 else f"{start}, {stop}"
            return _suite(f"for {var} in {'range' if kind == 'serial' else kind}({bounds})", body)
        case If(test, body, otherwise):
            lines = _suite(f"if {test}", body)
            return lines + _suite("else", otherwise) if otherwise else lines
        case Let(var, value, body):
            return _suite(f"let {var} = {value}", body)
        case Alloc(buffers, body):
            return _suite(f"alloc {', '.join(map(_declaration, buffers))}", body)
        case Store(guards=guards) if guards:
            return _suite(f"if {_listed(guards, ' and ')}", (replace(stmt, guards=()),))
        case Call(target=target, intrinsic=intrinsic, sources=sources):
            return [f"{intrinsic}({_listed((target, *sources))})"]
        case Store(target, value, reducer):
            return [_assignment(target, value, reducer)]
    return _by_fields(stmt)


def _assignment(target: Expr, value: Expr, reducer: str | None) -> str:
    if reducer in ("max", "min"):
        return f"{target} = tir.{REDUCERS[reducer]}({target}, {value})"
    return f"{target} {REDUCERS[reducer] if reducer else ''}= {value}"


def _declaration(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}[{_listed(buffer.shape)}] in {buffer.scope}"


def _by_fields(stmt: Any) -> list[str]:
    """Any other statement, so that a new kind prints without a case of its own."""
    names = [field.name for field in fields(stmt) if field.name != "body"]
    head = f"{type(stmt).__name__}({', '.join(_value(getattr(stmt, name)) for name in names)})"
    return _suite(head, stmt.body) if hasattr(stmt, "body") else [head]


def _value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_value, value))})"
    if isinstance(value, Expr | str):
        return repr(value)
    if isinstance(value, Buffer):
        return value.name
    return "..." if hasattr(value, "__dataclass_fields__") else repr(value)


def _listed(exprs: tuple[Expr, ...], separator: str = ", ") -> str:
    return separator.join(map(str, exprs))
