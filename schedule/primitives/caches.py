"""Primitives that put a copy between a block and a buffer."""

from tir.analysis.regions import accesses_of, footprint
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.tree import block_named, claim, reads
from tir.schedule.gate import Proposing, primitive
from tir.schedule.primitives.stages import Staging, any_element, redirected, starts_fresh
from tir.schedule.primitives.storage import checked_scope, picked_buffer
from tir.schedule.proposals import Copied


@primitive(Copied)
def cache_read(
    program: Program, block: Block, buffer: str | int, scope: str = "global"
) -> Proposing[Block]:
    """Makes a block read a copy of a buffer. The copy and its block are named `<buffer>_<scope>`.

    The copy holds just the elements read, and runs outside as many of the block's loops as do not
    write them first.
    """
    source = picked_buffer(program, block, buffer, [load.buffer for load in reads(block)], "reads")
    staging = Staging(program, block, [source.name], stores=False, own=True)
    cache = staging.buffer(f"{source.name}_{checked_scope(scope)}", source, scope)
    region = footprint(accesses_of(program, block.name, source.name, ["read"]), staging.outer)
    staging.before = staging.copy(cache.name, source, region, lambda at: (cache[at], source[at]))
    changed = redirected(
        block, lambda load: cache[load.indices] if load.buffer == source.name else None
    )
    program = yield Copied(staging.finish(changed), {cache.name: any_element(source)})
    return block_named(program, cache.name)


@primitive(Copied)
def cache_write(
    program: Program, block: Block, buffer: str | int, scope: str = "global"
) -> Proposing[Block]:
    """Makes a block write a copy of its buffer, which is then written back.

    The copy and that block are `<buffer>_<scope>`.

    A `+=` accumulates from zero, and is added on afterwards. Any other block that needs the old
    values gets them from a second copy, `<buffer>_<scope>_in`.
    """
    target = picked_buffer(program, block, buffer, [block.target.buffer], "writes")
    staging = Staging(program, block, [target.name], stores=True, own=False)
    cache = staging.buffer(f"{target.name}_{checked_scope(scope)}", target, scope)
    writes = accesses_of(program, block.name, target.name, ["write", "update"])
    changed, reducer, needs_old = starts_fresh(program, block, staging.depth)
    if needs_old:
        region = footprint(
            accesses_of(program, block.name, target.name, ["read", "write", "update"]),
            staging.outer,
        )
        staging.before = staging.copy(
            claim(f"{cache.name}_in", staging.taken),
            target,
            region,
            lambda at: (cache[at], target[at]),
        )
    staging.after = staging.copy(
        cache.name,
        target,
        footprint(writes, staging.outer),
        lambda at: (target[at], cache[at]),
        reducer,
    )
    changed = redirected(
        changed,
        lambda load: cache[load.indices] if load.buffer == target.name else None,
        cache[block.target.indices],
    )
    program = yield Copied(staging.finish(changed), {cache.name: any_element(target)})
    return block_named(program, cache.name)
