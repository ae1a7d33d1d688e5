"""Products however they are spelled: the loops that make a block one, and a nest of its own."""

from typing import NamedTuple

from tir.analysis.contraction import contraction_of, operands_following
from tir.analysis.statements import as_sum
from tir.ir.expr import Expr, Op
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import path_to, reads, touched
from tir.schedule.estimates import likely
from tir.schedule.rules.nests import blocks_in, crossing_buffers, isolate, own_loops, privatize_in
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses, all_run_along, runs_along
from tir.targets.target import Target

LEAST_EXTENT = 24  # of each of a product's three loops; with fewer, its tiles are mostly edges


class Product(NamedTuple):
    """The loops of `result[i, j] = reduce(left[i, k], right[k, j])`, by name."""

    i: str
    j: str
    k: str


def product_of(sch: Schedule, name: str, least: int = LEAST_EXTENT) -> Product | None:
    """Unlike a contraction, it may have any affine indices and bounds, and work in place."""
    block = sch.get(name)
    result, *sources = accesses(block)
    if not block.reducer or block.when or touched([load.indices for load in accesses(block)]):
        return None
    extents = _long_loops(sch, block, least)
    kept, uses = variables(result), list(map(variables, sources))
    found = [
        Product(i, j, k)
        for j in extents
        if runs_along(result, j)
        for k in extents
        if k not in kept and any({j, k} <= used for used in uses)
        for i in extents
        if i in kept and i != j and any({i, k} <= used for used in uses)
        if not any({i, j, k} <= used for used in uses)
    ]
    return max(reversed(found), key=lambda one: extents[one.i] * extents[one.k], default=None)


def _long_loops(sch: Schedule, block: Block, least: int) -> dict[str, int]:
    loops = [loop for loop in path_to(sch.program, block) if isinstance(loop, For)]
    return {loop.var: likely(loop.extent) for loop in loops if likely(loop.extent) >= least}


def may_be_product(sch: Schedule, name: str) -> bool:
    """Whether an update stands in three long loops, and reads a matrix again along one of them."""
    block = sch.get(name)
    loops = set(_long_loops(sch, block, LEAST_EXTENT))
    _, *sources = accesses(block)
    is_reused = any(2 <= len(variables(load) & loops) < len(loops) for load in sources)
    return bool(block.reducer or as_sum(block)) and is_reused


def spelled_as_product(sch: Schedule, name: str) -> Product | None:
    """Makes a sum of a subtraction, and gives scalars and scratch rows a copy for each iteration.

    It stops as soon as the block is a product.
    """
    if as_sum(sch.get(name)):
        sch.as_reduction(name)
    # The first loop becomes the copies' last dimension, along which the vectors will run.
    loads, loops = accesses(sch.get(name))[1:], sch.get_loops(name)[::-1]
    for loop in sorted(loops, key=lambda loop: not all_run_along(loads, loop.name)):
        if product := product_of(sch, name):
            return product
        privatize_in(sch, loop, touched(sch.get(name)))
    return product_of(sch, name)


def normalise(sch: Schedule, cpu: Target, block: Block) -> None:
    """Spells a product as the later rules expect it, in loops of its own."""
    name = block.name
    if not may_be_product(sch, name):
        return
    trial = sch.copy()
    if (product := spelled_as_product(trial, name)) is None or works_in_place(trial.get(name)):
        return
    spelled_as_product(sch, name)
    loops = sch.get_loops(name)
    first = next(at for at, loop in enumerate(loops) if loop.name in product)
    if first > 0:
        with sch.attempt("a nest of its own") as tried:
            isolate(sch, name)
        if tried.refusal is None:
            return
    crossing = set().union(*(crossing_buffers(sch.get(loop)) for loop in loops[first:]))
    for loop in reversed(loops[first:]):
        privatize_in(sch, loop, crossing)
    isolate(sch, name, loops[first])


def works_in_place(block: Block) -> bool:
    return block.target.buffer in touched(reads(block))


def has_own_loops(sch: Schedule, name: str, product: Product) -> bool:
    return set(product) <= {loop.name for loop in own_loops(sch, name)}


def is_plain_contraction(sch: Schedule, nest: For) -> bool:
    """Whether a nest is a box of products of plain operands, as the contraction rule wants."""
    name, *others = blocks_in(nest)
    block, product = sch.get(name), product_of(sch, name)
    if others or product is None or contraction_of(block) is None:
        return False
    if variables([(loop.start, loop.stop) for loop in find(nest, For)]):
        return False
    sides = (operands(block, product, free) for free in (product.i, product.j))
    return not any(has_arithmetic(operand) for side in sides for operand in side)


def operands(block: Block, product: Product, free: str) -> list[Expr]:
    """The largest parts of a product's term that are on the side of loop `free`."""
    other = product.j if free == product.i else product.i
    return operands_following(block, {free, product.k}, {other})


def has_arithmetic(operand: Expr) -> bool:
    """Whether it is more than a load that is perhaps converted or masked."""
    return any(
        node.name not in ("cast", "rounded", "select", "neg")
        for node in find(operand, Op)
        if not node.dtype.weak and node.dtype.kind != "b"
    )
