"""Products of narrow integers, on a CPU with an instruction for several terms at once."""

import math

from tir.analysis.frozen import depends_only_on
from tir.analysis.widening import holds_all
from tir.ir.dtypes import DType, i32
from tir.ir.expr import Expr, Load, Var, cast
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.tiles import accumulate_in_registers, prefetch_results, register_tile
from tir.schedule.rules.matmul import Matmul
from tir.schedule.rules.tile_sizes import even_part, tile_count
from tir.schedule.strides import runs_along
from tir.targets.dots import KINDS, SUMS, Dot

LEAST_ROWS = 8  # with fewer, packing the right operand costs too much, unless it is frozen
SPARE_SHARE = 1 / 7  # of the registers; with fewer, GCC moves the sums about in the hot loop
UNROLLED_TERMS = 8


def fitting_instruction(matmul: Matmul) -> Dot | None:
    """The fastest one whose types hold the operands."""
    if len(matmul.operands) != 2 or matmul.dtype is not i32:
        return None
    left, right = matmul.operands
    block = matmul.sch.get(matmul.block)
    if left.buffer == right.buffer or not runs_along(block.target, matmul.j.axis):
        return None
    is_product = block.value == cast(left, i32) * cast(right, i32)
    is_matrix = {str(position) for position in right.indices} == {matmul.j.axis, matmul.k.axis}
    is_frozen = depends_only_on(matmul.sch.program, right.buffer, matmul.sch._frozen)
    has_rows = matmul.i.total >= LEAST_ROWS or is_frozen
    is_plain = not matmul.outer and not matmul.k.others and runs_along(left, matmul.k.axis)
    if not (is_product and is_matrix and has_rows and is_plain):
        return None
    available = (kind for kind in KINDS if kind.needs in matmul.target.instructions)
    fitting = (kind for kind in available if holds_all(kind.shared, left.dtype))
    return next((kind for kind in fitting if holds_all(kind.own, right.dtype)), None)


def by_instruction(matmul: Matmul, threads: int) -> list[LoopHandle]:
    """The right operand is packed whole, with the terms of each sum side by side.

    An operand of a narrower type than the instruction's is widened in its copy.
    """
    sch, level_2 = matmul.sch, matmul.target.cache_bytes[1]
    kind = fitting_instruction(matmul)
    assert kind
    spare = math.ceil(SPARE_SHARE * matmul.target.vector_registers)
    height, width = register_tile(matmul, is_padded=False, spare=spare, unit=SUMS)
    pads, crop = matmul.pad(1, SUMS, kind.terms)
    roles = matmul.current_roles()
    (left,), (right,) = roles.left_operands, roles.right_operands

    def copied(load: Load, dtype: DType) -> str:
        copy = (
            load.buffer if load.buffer in pads else sch.cache_read(matmul.block, load.buffer).name
        )
        if load.dtype is not dtype:
            sch.set_dtype(copy, dtype)
        return copy

    if left.dtype is not kind.shared:
        copied(left, kind.shared)
    copy = copied(right, kind.own)
    k_size = even_part(matmul.k.extent, level_2 // 6 // width // kind.own.bytes, UNROLLED_TERMS)
    rows = even_part(matmul.i.extent, level_2 // 2 // k_size // kind.shared.bytes, height)
    panel_count = tile_count(tile_count(matmul.j.extent, width), threads)

    blocks, io, ii = sch.split(matmul.i.loop, [None, rows // height, height])
    parts, jo, ji = sch.split(matmul.j.loop, [None, panel_count, width])
    ko, ki = sch.split(matmul.k.loop, [None, k_size])
    steps, terms = sch.split(ki, [None, kind.terms])
    vectors, sums = sch.split(ji, [None, SUMS])
    sch.reorder(ko, parts, blocks, jo, io, steps, ii, vectors, sums, terms)
    product = accumulate_in_registers(matmul, ko, io, ii, None, crop)
    sch.unroll(vectors)

    j_at = right.indices.index(Var(str(matmul.j.axis)))

    def layout(*point: Expr) -> tuple[Expr, ...]:
        j, k = point[j_at], point[1 - j_at]
        return j // width, k // kind.terms, j % width, k % kind.terms

    sch.transform_layout(copy, layout)
    loops = sch.get_loops(copy)
    panels, columns = sch.split(loops[j_at], [None, width])
    groups, group = sch.split(loops[1 - j_at], [None, kind.terms])
    sch.reorder(panels, groups, columns, group)
    sch.unroll(group)
    sch.vectorize(columns)

    init = sch.decompose_reduction(product, steps)
    sch.vectorize(sch.get_loops(init)[-1])
    sch.tensorize(sums, f"{kind.name}_n" if j_at else f"{kind.name}_t")
    if kind.terms == 2:  # their code has a loop, so GCC would not unroll the one around it
        sch.unroll(sch.split(steps, [None, UNROLLED_TERMS // kind.terms])[1])
    sch.prefetch(jo, copy, 1)
    prefetch_results(matmul, io)
    return [parts, blocks, jo]
