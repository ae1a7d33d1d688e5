"""A lowered program as a C file."""

from collections.abc import Collection

from tir.codegen.c.loops import Loops
from tir.codegen.c.names import Names
from tir.codegen.c.scratch import Request, greatest
from tir.codegen.c.statements import braced
from tir.codegen.nodes import Function, Invoke, Raw
from tir.ir.arith import Ranges
from tir.ir.dtypes import DType
from tir.ir.expr import Load, Op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find


def emit(program: Program, sizes: Collection[str]) -> str:
    callees = list(dict.fromkeys(call.function for call in find(program.body, Invoke)))
    names = Names()
    # A function gives the same value in all of the program, be it in a vector or not.
    for one in (program, *(callee.program for callee in callees)):
        names.in_vectors |= _vector_operators(one)
    if callees:
        return _Caller(program, sizes, names, callees).file()
    return Loops(program, sizes, names).file()


def _vector_operators(program: Program) -> set[tuple[str, DType]]:
    vectorized = [loop for loop in find(program.body, For) if loop.kind == "vectorized"]
    return {(node.name, node.dtype.computed_as) for node in find(vectorized, Op)}


class _Caller(Loops):
    """The file of a program that calls functions. Each of those is a part, as parts.h describes.

    The functions run one after the other, so they all use the same scratch memory.
    """

    def __init__(
        self, program: Program, sizes: Collection[str], names: Names, callees: list[Function]
    ) -> None:
        super().__init__(program, sizes, names)
        # Part 0 is the caller.
        self.callees = {callee: f"tir_group_{part}" for part, callee in enumerate(callees, 1)}
        needs = []
        for part, (callee, name) in enumerate(self.callees.items(), 1):
            needs += self.define(callee, name, part)
        self.callees_scratch = "tir_scratch"
        if needs:
            self.callees_scratch = self.scratch.reserve(Request("tir_groups_at", greatest(needs)))
        self.has_checks |= any(call.statuses for call in find(program.body, Invoke))

    def define(self, callee: Function, name: str, part: int) -> list[str]:
        """Adds a function to the file. Returns the size of its scratch memory, if it needs any."""
        writer = Loops(callee.program, self.sizes, self.names, tile_prefix=f"{name}_tile")
        head = f"TIR_GROUP int {writer.prototype(name)}"
        definition = braced(head, writer.function_body())
        self.functions += [[f"{head};", f"#if TIR_HAS_PART({part})"], *writer.functions]
        self.functions.append([*definition, "#endif"])

        starts, _, total = writer.scratch.layout()
        if not starts:
            return []
        sizes = [self.names[size] for size in self.sizes]
        declared = ", ".join(f"i64 {size}" for size in sizes) or "void"
        head = f"TIR_INLINE f64 {name}_scratch({declared})"
        self.functions.append(braced(head, [*starts, f"return {total};"]))
        return [f"{name}_scratch({', '.join(sizes)})"]

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        if not isinstance(stmt, Invoke):
            return super().statement(stmt, ranges)
        passed = [
            self.address(one) if isinstance(one, Load) else self.names[one.name]
            for one in stmt.arguments
        ]
        passed += [self.names[size] for size in self.sizes]
        call = f"{self.callees[stmt.function]}({', '.join([*passed, self.callees_scratch])})"
        if not stmt.statuses:
            return [f"{call};"]
        changed = [(own, ours) for own, ours in stmt.statuses if own != ours]
        cases = "".join(f"tir_fault == {own} ? {ours} : " for own, ours in changed)
        return [f"if ((tir_fault = {call})) return {cases}tir_fault;"]

    def address(self, element: Load) -> str:
        if element.indices == (0,) and element.buffer not in self.variables:
            return self.names[element.buffer]
        return f"&{self.scalars({}).element(element)}"

    def arranged(self, frame: list[list[str]]) -> list[list[str]]:
        top = [f'#include "{self.header}"', '#include "parts.h"', *self.names.support]
        raws = [raw for callee in self.callees for raw in find(callee.program.body, Raw)]
        if not any(raw.support for raw in raws):  # which may define what must be defined just once
            top.append(f"#define TIR_PARTS {len(self.callees) + 1}")
        return [top, *self.functions, ["#if TIR_HAS_PART(0)"], *frame, ["#endif"]]
