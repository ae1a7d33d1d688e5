"""Gives a nest that fills fragments a version with no tests on indices, for full tiles."""

from dataclasses import replace

from tir.codegen.nodes import Store, allocated, with_children
from tir.codegen.passes.tiles import separate_full_tiles
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import rebuild


def separate_full_fragments(program: Program) -> Program:
    """Threads may take different versions, so a nest must hold nothing that they do together."""
    held = {name for name, buffer in allocated(program.body).items() if buffer.scope == "fragment"}

    def is_plain(stmt: Stmt) -> bool:
        if isinstance(stmt, For):
            return stmt.kind in ("unrolled", "vectorized") and all(map(is_plain, stmt.body))
        return type(stmt) is Store and stmt.target.buffer in held

    def visit(stmt: Stmt) -> Stmt | Body:
        if is_plain(stmt):
            return separate_full_tiles(replace(program, body=(stmt,))).body
        return with_children(stmt, visit)

    return replace(program, body=rebuild(program.body, visit)) if held else program
