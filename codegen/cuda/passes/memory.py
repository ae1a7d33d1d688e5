"""Decides which memory each temporary of a kernel is in, and how many copies of it there are."""

import math
from dataclasses import replace

from tir.codegen.cuda.nodes import located, runs_on_threads
from tir.codegen.nodes import Alloc, Let, Store, allocating, with_children
from tir.errors import TargetLimit
from tir.ir.arith import interval, simplify
from tir.ir.expr import Expr, Load, Var
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, rebuild, rewrite
from tir.ir.tree import hull, touched
from tir.text.draft import of_sizes

MOST_LOCAL = 512 << 10  # bytes of local memory that a thread can have
MOST_UNASKED = 8 << 10  # bytes of a temporary that goes to local or shared memory without a scope


def place_temporaries(kernel: Body, host: tuple[For, ...]) -> tuple[Body, list[Buffer]]:
    """The kernel with just its threads' own temporaries, and the others, each with its scope.

    In each store, `same_along` is cut down to the loops for all of whose threads it runs just once.
    """
    moved: list[Buffer] = []
    common: dict[str, tuple[str, ...]] = {}

    def move(buffer: Buffer, body: Body, loops: tuple[For, ...]) -> Body:
        """Takes a temporary to shared or global memory. Threads that differ in it get copies."""
        common[buffer.name] = _common_along(buffer, body, loops)
        thread_loops = [loop for loop in loops if loop.axis in THREAD_AXES]
        copies = [loop for loop in thread_loops if loop.var not in common[buffer.name]]
        new = _copied(buffer, copies, loops)
        crosses_blocks = any(loop.axis in BLOCK_AXES for loop in _inner_loops(buffer.name, body))
        if buffer.scope == "shared" and (crosses_blocks or math.isinf(size_in_bytes(new))):
            raise not_shared(buffer)
        if buffer.scope == "shared" or (not crosses_blocks and size_in_bytes(new) <= MOST_UNASKED):
            moved.append(replace(new, scope="shared"))
        else:
            copies = [loop for loop in loops if loop.axis in BLOCK_AXES] + copies
            moved.append(replace(_copied(buffer, copies, loops), scope="global"))
        own = tuple(simplify(Var(loop.var) - loop.start) for loop in copies)

        def in_own_copy(load: Load) -> Load | None:
            is_moved = load.buffer == buffer.name
            return replace(load, indices=(*own, *load.indices)) if is_moved else None

        return rewrite(body, in_own_copy, Load)

    def visit(stmt: Stmt, loops: tuple[For, ...]) -> Stmt | Body:
        if isinstance(stmt, Store):
            return replace(stmt, same_along=common.get(stmt.target.buffer, ()))
        if isinstance(stmt, Alloc):
            kept, body = [], stmt.body
            for buffer in stmt.buffers:
                if buffer.scope == "fragment":
                    kept.append(buffer)
                elif _fits_one_thread(buffer, body):
                    kept.append(replace(buffer, scope="local"))
                else:
                    body = move(buffer, body, loops)
            return allocating(kept, rebuild(body, lambda child: visit(child, loops)))
        inside = (*loops, stmt) if isinstance(stmt, For) else loops
        return with_children(stmt, lambda child: visit(child, inside))

    kernel = rebuild(kernel, lambda stmt: visit(stmt, host))
    # A pipeline repeats its copying statements, and with them their temporaries.
    return kernel, list(dict.fromkeys(moved))


def not_shared(buffer: Buffer) -> TargetLimit:
    return TargetLimit(
        f"{buffer.name} is in shared memory, so one block of threads must write and read it, and"
        f" its size must be constant, not {list(buffer.shape)}; move its block inside the blockIdx"
        " loops with compute_at"
    )


def size_in_bytes(buffer: Buffer) -> float:
    """It is infinite if the shape is not constant."""
    extents = [max(extent, 1) if isinstance(extent, int) else math.inf for extent in buffer.shape]
    return math.prod(extents) * buffer.dtype.bytes


def _fits_one_thread(buffer: Buffer, body: Body) -> bool:
    if buffer.scope == "shared" or _inner_loops(buffer.name, body):
        return False
    return size_in_bytes(buffer) <= (MOST_LOCAL if buffer.scope == "local" else MOST_UNASKED)


def _inner_loops(name: str, body: Body) -> list[For]:
    """The bound loops that a temporary's values cross."""
    users = [loop for loop in find(body, For) if name in touched(loop)]
    for let in find(body, Let):
        if name in touched(let.value):
            users += find(let, For)
    return [loop for loop in users if loop.axis or runs_on_threads(loop)]


def _common_along(buffer: Buffer, body: Body, around: tuple[For, ...]) -> tuple[str, ...]:
    """The thread loops whose iterations all fill a temporary alike, and so can share one."""
    writers = [
        (stmt, path)
        for stmt, path, _ in located(body)
        if isinstance(stmt, Store) and stmt.target.buffer == buffer.name
    ]
    rebound = {loop.axis for _, path in writers for loop in path if isinstance(loop, For)}
    found = []
    for at, loop in enumerate(around):
        if loop.axis in THREAD_AXES and (buffer.scope == "shared" or loop.axis in rebound):
            is_innermost = all(other.axis != loop.axis for other in around[at + 1 :])
            if all(loop.var in store.same_along for store, _ in writers):
                found.append(loop.var)
            elif loop.axis in rebound and is_innermost:
                raise TargetLimit(
                    f"all threads fill {buffer.name} together, but another block fills it for"
                    f" each {loop.var} apart"
                )
    return tuple(found)


def _copied(buffer: Buffer, copies: list[For], loops: tuple[For, ...]) -> Buffer:
    """The buffer with a first dimension more for each of `copies`, which are among `loops`."""
    counts: list[Expr] = []
    names = [loop.var for loop in loops]
    for loop in copies:
        outer = loops[: names.index(loop.var)]
        most = hull(loop.extent, outer, greatest=True)
        if most is not None and loop.axis in THREAD_AXES:
            _, bound = interval(most)
            most = bound if math.isfinite(bound) else most
        if most is None or not of_sizes(most):
            raise TargetLimit(
                f"each iteration of loop {loop.var} needs its own {buffer.name}, but their number"
                " has no plain bound"
            )
        counts.append(most)
    return replace(buffer, shape=(*counts, *buffer.shape))
