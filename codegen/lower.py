"""From a scheduled program to loops, tests and stores on flat arrays."""

from collections.abc import Callable
from dataclasses import replace

from tir.analysis.matching import matches
from tir.codegen.functions import lower_to_functions
from tir.codegen.passes.blocks import open_blocks
from tir.codegen.passes.checks import lift_checks
from tir.codegen.passes.flatten import flatten_indices
from tir.codegen.passes.guards import hoist_guards
from tir.codegen.passes.inits import place_inits
from tir.codegen.passes.integers import make_integers_exact
from tir.codegen.passes.intrinsics import check_intrinsics, spell_calls
from tir.codegen.passes.partial_unrolling import limit_unrolling
from tir.codegen.passes.registers import promote_to_registers
from tir.codegen.passes.rounding import settle_rounding
from tir.codegen.passes.short_lanes import shorten_lanes
from tir.codegen.passes.speculation import speculate_loads
from tir.codegen.passes.tiles import separate_full_tiles
from tir.codegen.passes.transposes import transpose_in_registers
from tir.codegen.passes.unroll import unroll_loops
from tir.codegen.passes.vectors import split_vectors
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import rewrite

# It is told the name of each pass that changes the program, and given the result.
Watcher = Callable[[str, Program], None]


def lower(program: Program, vector_bytes: int, watch: Watcher | None = None) -> Program:
    check_intrinsics(program, "c")
    return lower_to_functions(program, lambda group: _lower_function(group, vector_bytes, watch))


def _lower_function(program: Program, vector_bytes: int, watch: Watcher | None) -> Program:
    def run(lowering_pass: Callable[..., Program], *args: object) -> None:
        nonlocal program
        before, program = program, lowering_pass(program, *args)
        if watch and program.body != before.body:
            watch(lowering_pass.__name__, program)

    run(settle_rounding)  # before any pass that simplifies
    run(unbind_loops)
    tensorized = matches(program)
    run(place_inits)
    # This is the last pass that sees blocks, and so the last that can ask about dataflow.
    run(open_blocks, tensorized)
    run(lift_checks)  # while each loop still has its whole range
    run(speculate_loads)
    run(shorten_lanes)
    # A vector's tail is one more guard for hoist_guards and separate_full_tiles.
    run(split_vectors, vector_bytes)
    run(limit_unrolling)
    run(hoist_guards)
    run(separate_full_tiles)
    run(unroll_loops)
    run(promote_to_registers)  # unrolling has made a tile's indices constant
    run(transpose_in_registers)
    run(spell_calls)
    run(flatten_indices)
    run(make_integers_exact)  # last, as algebra would undo it
    return program


def unbind_loops(program: Program) -> Program:
    """On a CPU, a loop that is bound to a GPU's axis runs in order."""
    return rewrite(program, lambda loop: replace(loop, kind="serial") if loop.axis else None, For)
