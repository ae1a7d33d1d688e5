"""From a scheduled program to loops, tests and stores on flat arrays."""

from dataclasses import replace

from tir.analysis.matching import matches
from tir.codegen.passes.blocks import open_blocks
from tir.codegen.passes.flatten import flatten_indices
from tir.codegen.passes.guards import hoist_guards
from tir.codegen.passes.inits import place_inits
from tir.codegen.passes.integers import make_integers_exact
from tir.codegen.passes.intrinsics import check_intrinsics, spell_calls
from tir.codegen.passes.registers import promote_to_registers
from tir.codegen.passes.rounding import settle_rounding
from tir.codegen.passes.tiles import separate_full_tiles
from tir.codegen.passes.unroll import unroll_loops
from tir.codegen.passes.vectors import split_vectors
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import rewrite


def lower(program: Program, vector_bytes: int) -> Program:
    check_intrinsics(program, "c")
    program = settle_rounding(program)  # before any pass that simplifies
    program = rewrite(
        program, lambda loop: replace(loop, kind="serial") if loop.axis else None, For
    )
    program = open_blocks(
        place_inits(program), matches(program)
    )  # the last pass that sees blocks, and can ask about dataflow
    program = split_vectors(
        program, vector_bytes
    )  # a tail is one more guard for the next two passes
    program = hoist_guards(program)
    program = separate_full_tiles(program)
    program = unroll_loops(program)
    program = promote_to_registers(
        program
    )  # after unrolling, which makes a tile's indices constant
    program = spell_calls(program)
    program = flatten_indices(program)
    return make_integers_exact(program)
