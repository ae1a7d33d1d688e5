"""From a scheduled program to the host's loops around kernels."""

from dataclasses import replace

from tir.analysis.matching import matches
from tir.analysis.order import race
from tir.analysis.unravel import pieces
from tir.codegen.cuda.nodes import derived_from, runs_on_threads
from tir.codegen.cuda.passes.fragments import spread_fragments
from tir.codegen.cuda.passes.kernels import split_kernels
from tir.codegen.cuda.passes.pipelines import await_products, place_pipelines
from tir.codegen.cuda.passes.stores import check_tma_stores
from tir.codegen.cuda.passes.tiles import separate_full_fragments
from tir.codegen.cuda.passes.units import fold_unit_variables
from tir.codegen.cuda.passes.vectors import vectorize_accesses
from tir.codegen.passes.blocks import open_blocks
from tir.codegen.passes.flatten import flatten_indices
from tir.codegen.passes.guards import hoist_guards
from tir.codegen.passes.integers import make_integers_exact
from tir.codegen.passes.intrinsics import check_intrinsics, spell_calls
from tir.codegen.passes.rounding import settle_rounding
from tir.codegen.passes.unroll import unroll_loops
from tir.ir.inits import expand
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find, rewrite


def lower(program: Program, architecture: str) -> Program:
    check_intrinsics(program, f"cuda:{architecture}")
    program = settle_rounding(program)  # before any pass that simplifies
    program = rewrite(program, _without_cpu_annotations, For)
    blocks = replace(program, body=expand(program.body))
    tensorized = matches(program)
    check_tma_stores(program, tensorized)
    program = open_blocks(blocks, tensorized)
    program = fold_unit_variables(program)
    # Before guards change its loops.
    program = spread_fragments(program, lambda loop: not race(blocks, loop, updates_commute=True))
    # For now, only the guards that all threads agree on, as a barrier may come to stand in them.
    program = hoist_guards(program, avoid=_varying_among_threads(program))
    program = place_pipelines(program)
    program = split_kernels(program, pieces(blocks.body))
    program = hoist_guards(program)  # the rest, as far as the barriers let them
    program = await_products(program)
    program = separate_full_fragments(program)
    program = vectorize_accesses(program)
    program = unroll_loops(program, most=1)  # NVRTC unrolls the others, and faster
    program = spell_calls(program)
    program = flatten_indices(program)
    return make_integers_exact(program)


def _without_cpu_annotations(loop: For) -> For:
    return replace(loop, prefetches=(), kind="serial" if loop.kind == "parallel" else loop.kind)


def _varying_among_threads(program: Program) -> set[str]:
    loops = {loop.var for loop in find(program.body, For) if runs_on_threads(loop)}
    return derived_from(program.body, loops)
