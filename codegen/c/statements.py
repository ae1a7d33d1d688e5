"""The statements that C and CUDA write alike."""

from __future__ import annotations

from collections.abc import Collection

from tir.codegen.c.scalars import LEVEL, Names, Scalars
from tir.codegen.nodes import Alloc, If, Inline, Let, Raw, Store, TensorMap, stored_to
from tir.ir.arith import Ranges, interval, is_affine, within
from tir.ir.expr import Expr, Load, Op, Scalar, all_of
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, variables


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


class Statements:
    def __init__(self, program: Program, names: Names) -> None:
        self.program, self.names, self.written = program, names, stored_to(program.body)
        self.has_checks = any(node.name == "check" for node in find(program.body, Op))
        self.variables: set[str] = set()  # the buffers that are plain variables
        self.unbounded = {param.name for param in program.params if isinstance(param, Scalar)}

    def declaration(self, buffer: Buffer) -> str:
        raise NotImplementedError

    def index_type(self, *bounds: Expr, ranges: Ranges) -> str:
        return "i64"

    def scalars(self, ranges: Ranges) -> Scalars:
        return Scalars(self.names, ranges, self.variables)

    def body(self, body: Body, ranges: Ranges) -> list[str]:
        """A declaration that has the scope to itself needs no braces."""
        lines: list[str] = []
        for stmt in body:
            own = self.statement(stmt, ranges)
            declares = len(own) > 1 and (
                isinstance(stmt, Alloc | Let)
                or (isinstance(stmt, For) and own[0].startswith("const "))
            )
            lines += braced("", own) if declares and len(body) > 1 else own
        return lines

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        scalars = self.scalars(ranges)
        match stmt:
            case Store(target, value, reducer, guards):
                return self.guarded(guards, [scalars.assignment(target, value, reducer)], ranges)
            case If(test, then, otherwise):
                lines = braced(f"if ({scalars.code(test).text})", self.body(then, ranges))
                return (
                    [*lines[:-1], *braced("} else", self.body(otherwise, ranges))]
                    if otherwise
                    else lines
                )
            case Let(var, value, body) if var in variables(body):
                self.unbounded |= set() if is_affine(value) else {var}
                line = (
                    f"const {self.index_type(value, ranges=ranges)} {self.names[var]} ="
                    f" {scalars.code(value).text};"
                )
                return [line, *self.body(body, {**ranges, var: interval(value, ranges)})]
            case Let(_, value, body):  # reading it may still fail a check
                return [
                    *[f"(void)({scalars.code(value).text});"]
                    * any(True for _ in find(value, Load)),
                    *self.body(body, ranges),
                ]
            case Alloc(buffers, body):
                return [*map(self.declaration, buffers), *self.body(body, ranges)]
            case Raw(parts, _, support):
                self.names.support |= dict.fromkeys([support] if support else [])
                return "".join(self.part(stmt, one, ranges) for one in parts).splitlines()
            case For():
                before, head = self.head(stmt, ranges, can_break=True)
                return [
                    *before,
                    *braced(
                        head, self.body(stmt.body, within(ranges, stmt.var, stmt.start, stmt.stop))
                    ),
                ]
        return [";"]

    def part(self, raw: Raw, part: str | Expr | TensorMap, ranges: Ranges) -> str:
        assert not isinstance(part, TensorMap)
        if isinstance(part, Load):
            return f"(&{self.scalars(ranges).element(part)})"
        return (
            part
            if isinstance(part, str)
            else self.scalars(ranges).code(part).within(LEVEL["*"] + 1)
        )

    def guarded(self, tests: Collection[Expr], lines: list[str], ranges: Ranges) -> list[str]:
        if not tests:
            return lines
        head = f"if ({self.scalars(ranges).code(all_of(tests)).text})"
        return (
            [f"{head} {lines[0]}"]
            if len(lines) == 1 and not lines[0].startswith(("if", "TIR"))
            else braced(head, lines)
        )

    def head(self, loop: For, ranges: Ranges, can_break: bool) -> tuple[list[str], str]:
        """What must come before a loop, and its `for`."""
        scalars, var = self.scalars(ranges), self.names[loop.var]
        kind = self.index_type(loop.start, loop.stop, ranges=ranges)
        stop, before = scalars.code(loop.stop).within(LEVEL["<<"]), []
        if isinstance(loop.stop, Op | Inline):
            before, stop = (
                [f"const {kind} tir_{var}_stop = {scalars.code(loop.stop).text};"],
                f"tir_{var}_stop",
            )
        # After a failed check, a loop whose bounds came from data may have no end in sight.
        on_data = (
            variables((loop.start, loop.stop))
            | {one.name for one in find((loop.start, loop.stop), Scalar)}
        ) & self.unbounded
        sound = " && tir_is_sound(&tir_fault)" if can_break and self.has_checks and on_data else ""
        return (
            before,
            f"for ({kind} {var} = {scalars.code(loop.start).text}; {var} < {stop}{sound}; ++{var})",
        )
