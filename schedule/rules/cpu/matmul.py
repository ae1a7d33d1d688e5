"""The rule for contractions on a CPU, and those of its forms that pack nothing.

A form takes a matmul and the number of threads for each matmul of the batch. It gives the loops
that those threads share. docs/rules.md gives the reasons for the forms.
"""

from tir.analysis.contraction import contraction_dimensions, contraction_of
from tir.analysis.sums import LONG_PRODUCT
from tir.ir.expr import Load, Op
from tir.ir.stmt import Block
from tir.ir.traversal import variables
from tir.schedule.estimates import MULTIPLY_ADDS_PER_THREAD, lane_bytes
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.channels import mixes_channels
from tir.schedule.rules.cpu.integer_products import by_instruction, fitting_instruction
from tir.schedule.rules.cpu.packing import packed
from tir.schedule.rules.cpu.prepacked import has_frozen_columns, prepacked
from tir.schedule.rules.cpu.tiles import SPARE_REGISTERS, accumulate_in_registers, lanes_of
from tir.schedule.rules.matmul import FEW_ROWS, Dimension, Matmul, as_matmul, fills_vectors
from tir.schedule.rules.nests import likely_extent, loops_by_axis
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import runs_along
from tir.targets.target import Target

TINY = 24  # rows and columns, up to which every tile is unrolled


def schedule(sch: Schedule, cpu: Target, block: Block) -> None:
    """Tiles a contraction for the registers, the caches and the threads."""
    if mixes_channels(sch, block):
        return
    _collapse_short_rows(sch, cpu, block)
    if (matmul := as_matmul(sch, cpu, block.name)) is None:
        return
    threads = _thread_count(matmul)
    form = _form(matmul)
    batch = matmul.batch if form in ("packed", "prepacked") else matmul.outer
    batch_size = _likely_batch(sch, batch)
    shares_batch = batch_size % threads == 0 or batch_size >= 4 * threads
    with sch.attempt(form) as tried:
        tasks = FORMS[form](matmul, 1 if shares_batch else threads)
    if tried.refusal:
        raise tried.refusal
    if threads > 1:
        for loop in batch if shares_batch else tasks:
            with sch.attempt("threads"):
                sch.parallel(loop)


def _collapse_short_rows(sch: Schedule, cpu: Target, block: Block) -> None:
    """Joins the last axes of a result if the very last would leave much of each vector empty.

    Packing absorbs the copies.
    """
    roles = contraction_of(block)
    if roles is None or len(roles.right) < 2:
        return
    loops = loops_by_axis(sch, block.name)
    if len(loops) < len(block.axes):
        return
    rows = likely_extent(sch, *(loops[axis] for axis in roles.left))
    columns = likely_extent(sch, loops[roles.right[-1]])
    if rows <= FEW_ROWS or fills_vectors(cpu, block, columns):
        return
    for axes in contraction_dimensions(sch.program, block.name).collapsible:
        if axes[-1] == roles.right[-1]:
            with sch.attempt("joined axes"):
                sch.reindex(block.name, [axes])
            return


def _thread_count(matmul: Matmul) -> int:
    cores = matmul.target.threads
    rows = max(matmul.i.total, 4)  # with fewer, reading the right operand sets the pace
    work = _likely_batch(matmul.sch, matmul.batch) * rows * matmul.j.total * matmul.k.total
    repaid = work / MULTIPLY_ADDS_PER_THREAD
    threads = max(min(cores, int(repaid)), 1)
    if cores > 1 and 1 / 8 <= repaid <= 8 * cores:
        return matmul.choose("threads", sorted({1, threads, cores}), threads)
    return threads


def _likely_batch(sch: Schedule, loops: list[LoopHandle]) -> int:
    """A loop over the parts of a long sum of symbolic depth most likely runs only once."""

    def counts_parts(loop: LoopHandle) -> bool:
        extent = sch.get(loop).extent
        return isinstance(extent, Op) and extent.name == "//" and extent.args[1] == LONG_PRODUCT

    return likely_extent(sch, *(loop for loop in loops if not counts_parts(loop)))


def _form(matmul: Matmul) -> str:
    if fitting_instruction(matmul):
        return "dot instruction"
    if has_frozen_columns(matmul):
        return "prepacked"
    rows, columns, depth = (dimension.total for dimension in matmul.dimensions)
    right = matmul.roles.right_operands[0]
    runs_along_columns = runs_along(right, matmul.j.axis)
    is_fixed = all(dimension.is_fixed for dimension in matmul.dimensions)
    if is_fixed and max(rows, columns) <= TINY and depth <= 4 * TINY and runs_along_columns:
        return "tiny"
    runs_along_terms = runs_along(right, matmul.k.axis) and not runs_along_columns
    in_place = "dot products" if runs_along_terms else "streamed"
    is_awkward = rows > 1 and not _suits(matmul, in_place)
    default = "packed" if rows > FEW_ROWS or is_awkward else in_place
    if FEW_ROWS // 4 <= rows <= 4 * FEW_ROWS:
        return matmul.choose("form", ["packed", in_place], default)
    return default


def _suits(matmul: Matmul, form: str) -> bool:
    """Whether a form that packs nothing would move its vectors whole, and not lane by lane."""
    roles = matmul.roles
    if form == "streamed":
        return not _scatters(matmul) and _ends_with(roles.right_operands[0], matmul.j)
    return not matmul.k.others and any(_ends_with(load, matmul.k) for load in roles.left_operands)


def _scatters(matmul: Matmul) -> bool:
    return not _ends_with(matmul.sch.get(matmul.block).target, matmul.j)


def _ends_with(load: Load, dimension: Dimension) -> bool:
    moving = [axes for axes in map(variables, load.indices) if axes]
    return dimension.axis in moving[-1]


def _height(matmul: Matmul, most: int) -> int:
    """The rows of a tile, by default `most` or a little less."""
    heights = {even_part(matmul.i.extent, size) for size in (2, 4, 6, 8, most)}
    return matmul.choose("rows", sorted(heights), even_part(matmul.i.extent, most))


def _tiny(matmul: Matmul, threads: int) -> list[LoopHandle]:
    """All fits in the level-1 cache, so nothing is packed.

    With the tiles unrolled, each edge has just the code that it needs.
    """
    sch, lanes = matmul.sch, lanes_of(matmul)
    width = even_part(matmul.j.extent, 3 * lanes, lanes)
    registers = matmul.target.vector_registers - SPARE_REGISTERS
    height = _height(matmul, registers // (width // lanes) - 1)
    pads, crop = matmul.pad(1, lanes, 1)
    for pad in sorted(pads):
        sch.compute_inline(pad)
    io, ii = sch.split(matmul.i.loop, [None, height])
    jo, ji = sch.split(matmul.j.loop, [None, width])
    ko, ki = sch.split(matmul.k.loop, [1, None])
    sch.reorder(*matmul.outer, ko, io, jo, *matmul.k.others, ki, ii, ji)
    accumulate_in_registers(matmul, ko, jo, ii, ji, crop)
    sch.unroll(io)
    sch.unroll(jo)
    return []


def _streamed(matmul: Matmul, threads: int) -> list[LoopHandle]:
    """Few rows: the large operand is read once and in place, a few of its rows side by side."""
    sch, cpu, lanes = matmul.sch, matmul.target, lanes_of(matmul)
    rows, columns = matmul.i.extent, matmul.j.extent
    height = _height(matmul, min(cpu.vector_registers // 2, 12))
    fitting = [
        count
        for count in (2, 3, 4, 8)
        if count * height < cpu.vector_registers and count * lanes <= columns
    ]
    vectors = max(min((cpu.vector_registers - 8) // height, 4, columns // lanes), 1)
    width = lanes * matmul.choose("vectors", [1, *fitting], vectors)
    # The results that are being summed stay in a part of the level-2 cache.
    room = cpu.cache_bytes[1] // matmul.choose("l2_part", [2, 4, 16, 64], 4)
    span = even_part(columns, room // (rows * lane_bytes(matmul.dtype)), width, threads)

    io, ii = sch.split(matmul.i.loop, [None, height])
    spans, jo, ji = sch.split(matmul.j.loop, [None, span // width, width])
    is_large = height * width > 16 * lanes  # a tile takes more terms to repay its loads and stores
    is_dear = is_large or _scatters(matmul)
    k_step = matmul.choose("k_step", [4, 8, 16, 32], 32 if is_dear else 8)
    ko, ki = sch.split(matmul.k.loop, [None, k_step])
    sch.reorder(*matmul.outer, spans, ko, jo, io, *matmul.k.others, ki, ii, ji)
    accumulate_in_registers(matmul, ko, io if matmul.i.axis else jo, ii, ji, None)
    if not is_dear:
        sch.unroll(ki)
    return [spans]


def _dot_products(matmul: Matmul, threads: int) -> list[LoopHandle]:
    """Few rows, and the large operand runs along k: so do the vectors."""
    sch, height = matmul.sch, _height(matmul, 4)
    # Each row takes a register for the left operand, and one is for the right.
    most = max((matmul.target.vector_registers - 1 - height) // height, 1)
    width = matmul.choose("columns", [min(size, most) for size in (2, 4, 6, 8, 12)], min(most, 8))
    io, ii = sch.split(matmul.i.loop, [None, height])
    jo, ji = sch.split(matmul.j.loop, [None, width])
    sch.reorder(*matmul.outer, jo, io, *matmul.k.others, matmul.k.loop, ji, ii)
    sch.vectorize(matmul.k.loop)
    sch.unroll(ji)
    sch.unroll(ii)
    return [jo]


FORMS = {
    "tiny": _tiny,
    "packed": packed,
    "dot instruction": by_instruction,
    "prepacked": prepacked,
    "streamed": _streamed,
    "dot products": _dot_products,
}
