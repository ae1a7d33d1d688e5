"""Copies to a GPU's shared memory, as the rules for contractions and for attention make them."""

from tir.ir.expr import Expr
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule

PANEL = 64  # 16-bit elements in a swizzled row


def swizzle_in_panels(sch: Schedule, copy: str, rows: int = -2, columns: int = -1) -> None:
    """Stores two dimensions of a buffer last, in panels of 128-byte rows."""

    def place(*at: Expr) -> tuple[Expr, ...]:
        others = (
            index
            for axis, index in enumerate(at)
            if axis not in (rows % len(at), columns % len(at))
        )
        return *others, at[columns] // PANEL, at[rows], at[columns] % PANEL

    sch.transform_layout(copy, place)
    sch.swizzle(copy, 128)


def copy_together(
    sch: Schedule, copy: str, loops: list[LoopHandle], threads: int, is_async: bool
) -> None:
    dtype, run = sch.get(copy).target.dtype, None
    if is_async:
        runs, run = sch.split(loops[-1], [None, 16 // dtype.bytes])
        loops = [*loops[:-1], runs]
    turns, own = sch.split(sch.fuse(*loops), [None, threads])
    sch.bind(own, "threadIdx.x")
    sch.unroll(turns)
    if run:
        sch.tensorize(run, f"cp_async_{dtype}")


def copy_by_tma(sch: Schedule, copy: str, down: LoopHandle, across: LoopHandle) -> None:
    panel, _ = sch.split(across, [None, PANEL])
    sch.reorder(panel, down)
    sch.unroll(panel)
    sch.tensorize(down, f"tma_{sch.get(copy).target.dtype}_{sch.get(down).extent}")
