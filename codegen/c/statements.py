"""The statements that C and CUDA write alike."""

from __future__ import annotations

from collections.abc import Collection

from tir.codegen.c.code import LEVEL
from tir.codegen.c.names import Names
from tir.codegen.c.scalars import Scalars
from tir.codegen.nodes import Alloc, If, Inline, Let, Raw, Store, TensorMap, has_check, stored_to
from tir.ir.arith import Ranges, interval, is_affine, within
from tir.ir.expr import Expr, Load, Op, Scalar, all_of
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, variables
from tir.ir.tree import touched


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def _declares(stmt: Stmt, first_line: str) -> bool:
    if isinstance(stmt, For):
        return first_line.startswith("const ")  # its stop
    return isinstance(stmt, Alloc | Let)


class Statements:
    def __init__(self, program: Program, names: Names) -> None:
        self.program, self.names, self.written = program, names, stored_to(program.body)
        self.has_checks = has_check(program.body)
        self.variables: set[str] = set()  # the buffers that are plain variables
        # The indices that come from data.
        self.unbounded = {param.name for param in program.params if isinstance(param, Scalar)}

    def declaration(self, buffer: Buffer) -> str:
        raise NotImplementedError

    def index_type(self, *bounds: Expr, ranges: Ranges) -> str:
        return "i64"

    def scalars(self, ranges: Ranges) -> Scalars:
        return Scalars(self.names, ranges, self.variables)

    def body(self, body: Body, ranges: Ranges) -> list[str]:
        """A statement that declares something gets braces, unless it has the scope to itself."""
        lines: list[str] = []
        for stmt in body:
            own = self.statement(stmt, ranges)
            needs_braces = len(body) > 1 and len(own) > 1 and _declares(stmt, own[0])
            lines += braced("", own) if needs_braces else own
        return lines

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        scalars = self.scalars(ranges)
        match stmt:
            case Store(target, value, reducer, guards):
                return self.guarded(guards, [scalars.assignment(target, value, reducer)], ranges)
            case If(test, then, otherwise):
                lines = braced(f"if ({scalars.code(test).text})", self.body(then, ranges))
                if otherwise:
                    lines[-1:] = braced("} else", self.body(otherwise, ranges))
                return lines
            case Let():
                return self.let(stmt, ranges)
            case Alloc(buffers, body):
                return [*map(self.declaration, buffers), *self.body(body, ranges)]
            case Raw(parts, _, support):
                if support:
                    self.names.support[support] = None
                return "".join(self.part(stmt, one, ranges) for one in parts).splitlines()
            case For(var, start, stop, body):
                before, head = self.head(stmt, ranges, can_break=True)
                return [*before, *braced(head, self.body(body, within(ranges, var, start, stop)))]
        return [";"]

    def let(self, let: Let, ranges: Ranges) -> list[str]:
        scalars = self.scalars(ranges)
        if let.var not in variables(let.body):
            # Nothing uses the value, but reading it may still fail a check.
            lines = [f"(void)({scalars.code(let.value).text});"] if touched(let.value) else []
            return lines + self.body(let.body, ranges)
        if not is_affine(let.value):
            self.unbounded.add(let.var)
        c_type = self.index_type(let.value, ranges=ranges)
        line = f"const {c_type} {self.names[let.var]} = {scalars.code(let.value).text};"
        return [line, *self.body(let.body, {**ranges, let.var: interval(let.value, ranges)})]

    def part(self, raw: Raw, part: str | Expr | TensorMap, ranges: Ranges) -> str:
        """The text for one part of a `Raw`."""
        assert not isinstance(part, TensorMap)
        if isinstance(part, str):
            return part
        if isinstance(part, Load):
            return f"(&{self.scalars(ranges).element(part)})"
        return self.scalars(ranges).code(part).within(LEVEL["*"] + 1)

    def guarded(self, tests: Collection[Expr], lines: list[str], ranges: Ranges) -> list[str]:
        if not tests:
            return lines
        head = f"if ({self.scalars(ranges).code(all_of(tests)).text})"
        # A macro may hold an `if` of its own.
        is_simple = len(lines) == 1 and not lines[0].startswith(("if", "TIR"))
        return [f"{head} {lines[0]}"] if is_simple else braced(head, lines)

    def head(self, loop: For, ranges: Ranges, can_break: bool) -> tuple[list[str], str]:
        """What must come before a loop, and its `for`."""
        scalars, var = self.scalars(ranges), self.names[loop.var]
        c_type = self.index_type(loop.start, loop.stop, ranges=ranges)
        stop, before = scalars.code(loop.stop), []
        if isinstance(loop.stop, Op | Inline):
            before.append(f"const {c_type} tir_{var}_stop = {stop.text};")
            test = f"{var} < tir_{var}_stop"
        else:
            test = f"{var} < {stop.within(LEVEL['<<'])}"
        # After a failed check, a loop whose bounds came from data may have no end in sight.
        bounds = (loop.start, loop.stop)
        used = variables(bounds) | {scalar.name for scalar in find(bounds, Scalar)}
        if can_break and self.has_checks and used & self.unbounded:
            test += " && tir_is_sound(&tir_fault)"
        return before, f"for ({c_type} {var} = {scalars.code(loop.start).text}; {test}; ++{var})"
