"""Copies of operands and results on a GPU, for contractions and for attention."""

from tir.ir.dtypes import DType
from tir.ir.expr import Expr
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.gpu.hardware import ASYNC_BYTES, FRAGMENT, HALF_BYTES, bind_grid
from tir.schedule.rules.nests import is_fixed, likely_extent
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule

SWIZZLE_BYTES = 128
PANEL = SWIZZLE_BYTES // HALF_BYTES  # 16-bit elements in a swizzled row
ROW_THREADS = 256  # that copy a part of a long row
IN_FLIGHT = 16  # the loads of each


def panel_of(dtype: DType) -> int:
    """The elements in a swizzled row."""
    return SWIZZLE_BYTES // dtype.bytes


def fragment_depth(dtype: DType) -> int:
    """The terms that one instruction of the tensor cores adds."""
    return FRAGMENT * HALF_BYTES // dtype.bytes


def swizzle_in_panels(sch: Schedule, copy: str, rows: int = -2, columns: int = -1) -> None:
    """Stores two dimensions of a buffer last, in panels of swizzled rows."""
    panel = panel_of(sch.program.buffers[copy].dtype)

    def layout(*point: Expr) -> tuple[Expr, ...]:
        moved = (rows % len(point), columns % len(point))
        others = [index for at, index in enumerate(point) if at not in moved]
        return *others, point[columns] // panel, point[rows], point[columns] % panel

    sch.transform_layout(copy, layout)
    sch.swizzle(copy, SWIZZLE_BYTES)


def copy_by_threads(sch: Schedule, loops: list[LoopHandle], threads: int) -> None:
    """A block's threads take turns at the iterations of a copy's loops."""
    turns, own = sch.split(sch.fuse(*loops), [None, threads])
    sch.bind(own, "threadIdx.x")
    sch.unroll(turns)


def copy_async(sch: Schedule, copy: str, loops: list[LoopHandle], threads: int) -> None:
    dtype = sch.get(copy).target.dtype
    runs, run = sch.split(loops[-1], [None, ASYNC_BYTES // dtype.bytes])
    copy_by_threads(sch, [*loops[:-1], runs], threads)
    sch.tensorize(run, f"cp_async_{dtype}")


def copy_async_if_possible(
    sch: Schedule, copy: str, loops: list[LoopHandle], threads: int, is_aligned: bool
) -> None:
    """cp.async fills only what lies past a buffer's end, so a padded slice needs plain loads."""
    if is_aligned:
        with sch.attempt("cp.async") as tried:
            copy_async(sch, copy, loops, threads)
        if tried.refusal is None:
            return
    copy_by_threads(sch, loops, threads)


def copy_by_tma(
    sch: Schedule, copy: str, loops: list[LoopHandle], instruction: str = "tma"
) -> None:
    rows, columns = loops
    dtype = sch.get(copy).target.dtype
    panels, _ = sch.split(columns, [None, panel_of(dtype)])
    sch.reorder(panels, rows)
    sch.unroll(panels)
    sch.tensorize(rows, f"{instruction}_{dtype}_{sch.get(rows).extent}")


def copy_by_ldmatrix(
    sch: Schedule, copy: str, loops: list[LoopHandle], side: str, is_transposed: bool
) -> None:
    """From shared memory into the fragments of the side "a" or "b" of an mma.sync."""
    dtype = sch.get(copy).target.dtype
    down, rows = sch.split(loops[0], [None, FRAGMENT])
    across, _ = sch.split(loops[1], [None, fragment_depth(dtype)])
    sch.reorder(down, across, rows)
    form = f"{side}_trans" if is_transposed else side
    sch.tensorize(rows, f"ldmatrix_{dtype}_{form}")


def copy_long_rows(sch: Schedule, copy: str) -> None:
    """Schedules a copy in global memory whose source may be misaligned, and so gives no vectors.

    A thread starts all its loads before its first store, which keeps as many bytes in flight.
    """
    *rows, columns = sch.get_loops(copy)
    most = IN_FLIGHT * ROW_THREADS
    length = likely_extent(sch, columns) if is_fixed(sch, columns) else most // 2
    size = even_part(length, most, ROW_THREADS)
    parts, turns, threads = sch.split(columns, [None, size // ROW_THREADS, ROW_THREADS])
    sch.reorder(threads, turns)
    sch.unroll(turns)
    sch.precompute(copy, threads, turns, whole_tiles=True)
    sch.bind(threads, "threadIdx.x")
    bind_grid(sch, [parts], rows)
