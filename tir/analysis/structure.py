"""Whether a program is well formed: within the limits, and with each loop where it may stand."""

from tir.analysis.facts import context
from tir.analysis.sites import nest_sites
from tir.analysis.unravel import is_piece, unravel_fault
from tir.errors import ProgramError
from tir.ir.expr import Expr
from tir.ir.limits import MOST_BLOCKS, check_size
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import Program
from tir.ir.stmt import BLOCK_AXES, Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import Path, bound_by, paths, touched, written

MOST_UNROLLED = 4096  # copies of a statement
MOST_LOOPS = 48  # around a statement


@per_node
def malformation(program: Program) -> str | None:
    """What keeps the proofs from reading a program at all."""
    if fault := too_many_blocks(program):
        return fault
    known = context(program)
    for at, nest in enumerate(program.body):
        if known in _contexts_checked(nest):
            continue
        if fault := unravel_fault(program, nest) or _misplaced_loop(nest):
            return fault
        try:
            for block in find(nest, Block):
                _check_block_size(block)
            nest_sites(program, at)
        except ProgramError as error:
            return str(error)
        _contexts_checked(nest).append(known)
    return None


def too_many_blocks(program: Program) -> str | None:
    if sum(map(_block_count, program.body)) > MOST_BLOCKS:
        return f"the program would have more than {MOST_BLOCKS:,} blocks, which is the limit."
    return None


@per_node
def _check_block_size(block: Block) -> None:
    check_size(block.target, block.value, *block.when, *block.where, *block.bindings.values())


@per_node
def _block_count(nest: Stmt) -> int:
    return len(list(find(nest, Block)))


@per_node
def _contexts_checked(nest: Stmt) -> list[tuple[Expr, ...]]:
    """The facts about the sizes under which a nest has been found well formed."""
    return []


def _misplaced_loop(nest: Stmt) -> str | None:
    for stmt, path in paths((nest,)):
        if len(path) > MOST_LOOPS:
            return f"loops are nested more than {MOST_LOOPS} deep, which is the limit."
        if stray := _used_outside(stmt, path):
            return f"{min(stray)} would be used outside its loop."
        if not isinstance(stmt, For):
            continue
        read_by_bounds = touched((stmt.start, stmt.stop))
        if read_by_bounds and (changing := read_by_bounds & written(stmt)):
            what = f"{min(changing)}, which its body writes"
            return f"the bounds of loop {stmt.var} would read {what}."
        if fault := _nesting_fault(stmt, path) or _unrolling_fault(stmt, path):
            return fault
    return None


def _nesting_fault(loop: For, path: Path) -> str | None:
    """Why a loop of its kind cannot stand inside those around it."""
    for outer in path:
        if isinstance(outer, For) and outer.kind == "vectorized":
            if loop.kind in ("parallel", "vectorized"):
                return (
                    f"loop {loop.var} cannot be {loop.kind} inside loop {outer.var}, which is"
                    " vectorized; fuse or reorder them."
                )
            if loop.axis or loop.intrinsic:
                return f"loop {loop.var} cannot be bound or tensorized inside a vectorized loop."
    for outer in path:
        if not (loop.axis and isinstance(outer, For) and outer.axis == loop.axis):
            continue
        blocks = [(stmt, own) for stmt, own in paths((loop,), path) if isinstance(stmt, Block)]
        is_shared_work = all(is_same_throughout(outer, block, own) for block, own in blocks)
        if outer.axis in BLOCK_AXES or not is_shared_work:
            return (
                f"loop {loop.var} is inside loop {outer.var}, which runs along {outer.axis} too."
                " That is only for a copy to shared memory that is the same for all threads:"
                " set the scope before compute_at."
            )
    return None


def _unrolling_fault(loop: For, path: Path) -> str | None:
    if loop.kind != "unrolled":
        return None
    copies = 1
    for one in (*path, loop):
        if isinstance(one, For) and one.kind == "unrolled":
            if not isinstance(one.extent, int):
                return (
                    f"loop {one.var} cannot be unrolled, as its extent {one.extent} is not"
                    " constant; split it first."
                )
            copies *= one.extent
    if copies > MOST_UNROLLED:
        return (
            f"unrolling would make {copies} copies of loop {loop.var}'s body, past the limit"
            f" of {MOST_UNROLLED}."
        )
    return None


def _used_outside(stmt: Stmt, path: Path) -> set[str]:
    """The variables that a statement itself uses, and that nothing around it gives a value."""
    if isinstance(stmt, For):
        return variables((stmt.start, stmt.stop)) - set(bound_by(path))
    if not isinstance(stmt, Block):
        return set()
    unbound_axes = variables((stmt.target, stmt.value, stmt.when)) - stmt.bindings.keys()
    unbound_loops = variables((stmt.axes, stmt.where)) - set(bound_by(path))
    return unbound_axes | unbound_loops


def is_same_throughout(loop: For, block: Block, path: Path) -> bool:
    """Whether a loop surely has iterations, and each runs just the same instances of a block."""
    inner = path[[one.id for one in path].index(loop.id) + 1 :]
    bounds = [(one.start, one.stop) for one in inner if isinstance(one, For)]
    if loop.var in variables((block.axes, block.where, bounds)):
        return False
    return isinstance(loop.extent, int) and loop.extent > 0 and not is_piece(loop)
