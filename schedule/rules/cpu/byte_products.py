"""Products of unsigned and signed bytes, on a CPU with an instruction for four terms at once."""

from tir.analysis.frozen import depends_only_on
from tir.ir.dtypes import i8, i32, u8
from tir.ir.expr import Expr, Var, cast
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.tiles import accumulate_in_registers, prefetch_results, register_tile
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.strides import runs_along
from tir.targets.dots import NEEDED_INSTRUCTIONS, SUMS, TERMS

LEAST_ROWS = 8  # with fewer, packing the right operand costs too much, unless it is frozen
SPARE_REGISTERS = 5  # with fewer, GCC moves an intrinsic's sums about in the hot loop


def fits_instruction(matmul: Matmul) -> bool:
    if not matmul.target.instructions >= NEEDED_INSTRUCTIONS or len(matmul.operands) != 2:
        return False
    left, right = matmul.operands
    is_product = matmul.sch.get(matmul.block).value == cast(left, i32) * cast(right, i32)
    has_types = (left.dtype, right.dtype, matmul.dtype) == (u8, i8, i32)
    is_matrix = {str(position) for position in right.indices} == {matmul.j.axis, matmul.k.axis}
    is_frozen = depends_only_on(matmul.sch.program, right.buffer, matmul.sch._frozen)
    has_rows = matmul.i.total >= LEAST_ROWS or is_frozen
    is_plain = not matmul.outer and not matmul.k.others and runs_along(left, matmul.k.axis)
    return is_product and has_types and is_matrix and has_rows and is_plain


def by_instruction(matmul: Matmul, threads: int) -> list[LoopHandle]:
    """The right operand is packed whole, with the four terms of each sum side by side."""
    sch, level_2 = matmul.sch, matmul.target.cache_bytes[1]
    height, width = register_tile(matmul, is_padded=False, spare=SPARE_REGISTERS)
    pads, crop = matmul.pad(1, SUMS, TERMS)
    (right,) = matmul.current_roles().right_operands
    k_size = even_part(matmul.k.extent, level_2 // 6 // width, TERMS)
    rows = even_part(matmul.i.extent, level_2 // 2 // k_size, height)
    panel_count = tile_count(tile_count(matmul.j.extent, width), threads)

    blocks, io, ii = sch.split(matmul.i.loop, [None, rows // height, height])
    parts, jo, ji = sch.split(matmul.j.loop, [None, panel_count, width])
    ko, ki = sch.split(matmul.k.loop, [None, k_size])
    steps, terms = sch.split(ki, [None, TERMS])
    vectors, sums = sch.split(ji, [None, SUMS])
    sch.reorder(parts, blocks, ko, jo, io, steps, ii, vectors, sums, terms)
    product = accumulate_in_registers(matmul, ko, io, ii, None, crop)
    sch.unroll(vectors)

    copy = right.buffer if right.buffer in pads else sch.cache_read(product, right.buffer).name
    j_at = right.indices.index(Var(str(matmul.j.axis)))

    def layout(*point: Expr) -> tuple[Expr, ...]:
        j, k = point[j_at], point[1 - j_at]
        return j // width, k // TERMS, j % width, k % TERMS

    sch.transform_layout(copy, layout)
    loops = sch.get_loops(copy)
    panels, columns = sch.split(loops[j_at], [None, width])
    groups, group = sch.split(loops[1 - j_at], [None, TERMS])
    sch.reorder(panels, groups, columns, group)
    sch.unroll(group)
    sch.vectorize(columns)

    init = sch.decompose_reduction(product, steps)
    sch.vectorize(sch.get_loops(init)[-1])
    sch.tensorize(sums, "dot_u8i8_n" if j_at else "dot_u8i8_t")
    sch.prefetch(jo, copy, 1)
    prefetch_results(matmul, io)
    return [parts]
