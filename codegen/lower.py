"""From a scheduled program to loops, tests and stores on flat arrays."""

from dataclasses import replace

from tir.analysis.matching import matches
from tir.codegen.functions import lower_to_functions
from tir.codegen.passes.blocks import open_blocks
from tir.codegen.passes.flatten import flatten_indices
from tir.codegen.passes.guards import hoist_guards
from tir.codegen.passes.inits import place_inits
from tir.codegen.passes.integers import make_integers_exact
from tir.codegen.passes.intrinsics import check_intrinsics, spell_calls
from tir.codegen.passes.partial_unrolling import limit_unrolling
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
    return lower_to_functions(program, lambda group: _lower_function(group, vector_bytes))


def _lower_function(program: Program, vector_bytes: int) -> Program:
    program = settle_rounding(program)  # before any pass that simplifies
    program = rewrite(program, _unbound, For)
    # This is the last pass that sees blocks, and so the last that can ask about dataflow.
    program = open_blocks(place_inits(program), matches(program))
    # A vector's tail is one more guard for hoist_guards and separate_full_tiles.
    program = split_vectors(program, vector_bytes)
    program = limit_unrolling(program)
    program = hoist_guards(program)
    program = separate_full_tiles(program)
    program = unroll_loops(program)
    program = promote_to_registers(program)  # unrolling has made a tile's indices constant
    program = spell_calls(program)
    program = flatten_indices(program)
    return make_integers_exact(program)


def _unbound(loop: For) -> For | None:
    """On a CPU, a loop that is bound to a GPU's axis runs in order."""
    return replace(loop, kind="serial") if loop.axis else None
