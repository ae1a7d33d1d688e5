"""Primitives that put a copy between a block and a buffer."""

from tir.analysis.regions import Region, accesses_of, footprint
from tir.ir.expr import Load
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Block, Body
from tir.ir.tree import block_named, claim, reads
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.stages import Staging, any_element, fresh_start, redirected
from tir.schedule.primitives.storage import checked_scope, picked_buffer
from tir.schedule.proposals import Copied


@primitive(Copied)
def cache_read(
    program: Program, block: Block, buffer: str | int, scope: str = "global"
) -> Proposing[Block]:
    """Makes a block read a copy of a buffer, and returns the block that copies.

    The copy and its block are named `<buffer>_<scope>`. It holds just the elements read, and runs
    outside as many of the block's loops as do not write them first.

        for i in range(8):              for i in range(8):
            B[i] = A[i] * 2       =>        A_local[i] = A[i]
                                        for i in range(8):
                                            B[i] = A_local[i] * 2
    """
    source = picked_buffer(program, block, buffer, [load.buffer for load in reads(block)], "reads")
    staging = Staging(program, block, [source.name], stores=False, own=True)
    cache = staging.buffer(f"{source.name}_{checked_scope(scope)}", source, scope)
    staging.before = _copy_in(staging, cache.name, source, cache, ["read"])
    changed = _reading(block, source, cache, block.target)
    program = yield Copied(staging.finish(changed), {cache.name: any_element(source)})
    return block_named(program, cache.name)


@primitive(Copied)
def cache_write(
    program: Program, block: Block, buffer: str | int, scope: str = "global"
) -> Proposing[Block]:
    """Makes a block write a copy of its buffer, and returns the block that writes that back.

    The copy and that block are named `<buffer>_<scope>`. A `+=` accumulates from zero, and is added
    on afterwards. Any other block that needs the old values gets them from a second copy,
    `<buffer>_<scope>_in`.

        for i in range(8):              for i in range(8):
            B[i] = A[i] * 2       =>        B_local[i] = A[i] * 2
                                        for i in range(8):
                                            B[i] = B_local[i]
    """
    target = picked_buffer(program, block, buffer, [block.target.buffer], "writes")
    staging = Staging(program, block, [target.name], stores=True, own=False)
    cache = staging.buffer(f"{target.name}_{checked_scope(scope)}", target, scope)
    start = fresh_start(program, block, staging.depth)
    if start.needs_old_values:
        name = claim(f"{cache.name}_in", staging.taken)
        staging.before = _copy_in(staging, name, target, cache, ["read", "write", "update"])
    stored = _footprint(staging, target, ["write", "update"])
    staging.after = staging.copy(
        cache.name, target, stored, lambda at: (target[at], cache[at]), start.reducer
    )
    changed = _reading(start.block, target, cache, cache[block.target.indices])
    program = yield Copied(staging.finish(changed), {cache.name: any_element(target)})
    return block_named(program, cache.name)


def _footprint(staging: Staging, buffer: Buffer, kinds: list[str]) -> Region:
    """The elements that the block's accesses of these kinds touch between the copies."""
    accesses = accesses_of(staging.program, staging.block.name, buffer.name, kinds)
    return footprint(accesses, staging.outer)


def _copy_in(staging: Staging, name: str, source: Buffer, cache: Buffer, kinds: list[str]) -> Body:
    region = _footprint(staging, source, kinds)
    return staging.copy(name, source, region, lambda at: (cache[at], source[at]))


def _reading(block: Block, source: Buffer, cache: Buffer, target: Load) -> Block:
    """A block that reads `cache` in place of `source`, and writes `target`."""

    def rule(load: Load) -> Load | None:
        return cache[load.indices] if load.buffer == source.name else None

    return redirected(block, rule, target)
