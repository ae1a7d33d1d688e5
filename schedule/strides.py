"""How a block's accesses move through memory as its loops advance."""

from collections.abc import Iterable

from tir.ir.arith import is_affine, row_major, simplify, stride
from tir.ir.expr import Expr, Load, Op
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import substitute


def accesses(block: Block) -> list[Load]:
    """The element that a block writes, then those that it reads, in terms of its loops."""
    parts = (block.target, block.value, *block.when)
    return list(find(substitute(parts, block.bindings), Load))


def _step(index: Expr, var: str) -> int | None:
    """The stride away from the borders, where lowering drops an index's clamps."""

    def unclamped(node: Op) -> Expr | None:
        moving = [arg for arg in node.args if variables(arg)]
        is_clamp = node.name in ("minimum", "maximum") and is_affine(node) and len(moving) == 1
        return moving[0] if is_clamp else None

    return stride(rewrite(index, unclamped, Op), var)


def runs_along(load: Load, var: str | None) -> bool:
    """Whether successive values of a variable give neighbouring elements, layouts aside."""
    if not var or not load.indices:
        return False
    return var not in variables(load.indices[:-1]) and _step(load.indices[-1], var) == 1


def all_run_along(loads: Iterable[Load], var: str) -> bool:
    """Whether those that move with a variable at all give neighbouring elements."""
    return all(runs_along(load, var) for load in loads if var in variables(load))


def is_scattered(load: Load, var: str) -> bool:
    """Whether the elements for successive values lie too far apart for whole loads and shuffles.

    Constant last indices are taken for the channels of a pixel.
    """
    indices = list(load.indices)
    while indices and isinstance(indices[-1], int):
        indices.pop()
    if var not in variables(indices):
        return False
    step = _step(indices[-1], var)
    return var in variables(indices[:-1]) or step is None or abs(step) > 8


def is_transposed(load: Load, rows: str, columns: str) -> bool:
    """Whether an access runs down the rows of a result, and jumps from column to column."""
    return runs_along(load, rows) and columns in variables(load)


def first_stride(buffer: Buffer, load: Load, var: str) -> Expr:
    """How many elements of storage an access moves when a variable goes from 0 to 1.

    A tiled layout or a fused loop has no one stride. This is the stride inside a tile.
    """
    indices = load.indices
    if buffer.layout:
        logical = dict(zip(buffer.layout.vars, indices, strict=True))
        indices = substitute(buffer.layout.indices, logical)
    origin: dict[str, Expr] = dict.fromkeys(variables(indices), 0)
    moves = [
        simplify(substitute(index, origin | {var: 1}) - substitute(index, origin))
        for index in indices
    ]
    return row_major(moves, stored_shape(buffer))
