"""What all of NVIDIA's cards share. What differs between them is in the Target."""

from tir.ir.dtypes import f32
from tir.ir.expr import Expr, Op, dtype_of
from tir.ir.rounding import unrounded
from tir.ir.stmt import THREAD_GROUPS, Block
from tir.schedule.handles import LoopHandle
from tir.schedule.schedule import Schedule

WARP = THREAD_GROUPS["warp"]
WARPGROUP = THREAD_GROUPS["warpgroup"]
FRAGMENT = 16  # the side of the tiles that mma.sync and ldmatrix take, and the depth of a wgmma
WGMMA_ROWS = 64
HALF_BYTES = 2  # of an operand of the tensor cores
ASYNC_BYTES = 16  # that cp.async copies at once; it and TMA need rows that are aligned to as many
# Shared memory that is not for tiles, but for aligning them and for TMA's barriers.
MMA_RESERVE = 1024
WGMMA_RESERVE = 2048


def tensor_core_factors(block: Block) -> tuple[Expr, Expr] | None:
    """The factors of a block's term, if they have one 16-bit type and are multiplied in f32."""
    match unrounded(block.value):
        case Op("*", (Op("cast", (left,)), Op("cast", (right,))), dtype) if dtype is f32:
            if dtype_of(left) is dtype_of(right) and dtype_of(left).is_half:
                return left, right
    return None


def bind_grid(sch: Schedule, *groups: list[LoopHandle]) -> None:
    """Binds each group of loops that is not empty, innermost first, to the grid's next axis."""
    for loops, axis in zip(filter(None, groups), "xyz", strict=False):
        sch.bind(sch.fuse(*loops), f"blockIdx.{axis}")
