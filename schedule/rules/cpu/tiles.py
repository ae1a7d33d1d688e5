"""A contraction's register tile on a CPU: its size, and how its results reach memory."""

from tir.ir.expr import Op, Var
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import reads, touched
from tir.schedule.estimates import vector_lanes
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.rules.matmul import Matmul, elementwise_consumer
from tir.schedule.rules.nests import is_unscheduled, isolate, loops_inside
from tir.schedule.rules.tile_sizes import rounded_up, tile_count
from tir.schedule.schedule import Schedule

LEAST_ACCUMULATORS = 11  # with fewer, a multiply-add waits for the result of an earlier one
LOAD_COST = 1.3  # in multiply-adds, which run beside the loads
ADDRESS_COST = 10  # to find a pixel from its number
SPARE_REGISTERS = 2  # for the left operand's broadcasts
TILES_TO_TUNE = 12


def lanes_of(matmul: Matmul) -> int:
    return vector_lanes(matmul.target, matmul.dtype)


def register_tile(
    matmul: Matmul, is_padded: bool = True, spare: int = SPARE_REGISTERS, unit: int = 1
) -> tuple[int, int]:
    """The rows and columns of the tile that does the work in the least time.

    The columns are a multiple of `unit`.
    """
    fitting = [
        (height, vectors)
        for height in range(1, 15)
        for vectors in (1, 2, 3, 4)
        if height * vectors + vectors + spare <= matmul.target.vector_registers
        if vectors * lanes_of(matmul) % unit == 0
    ]
    ranked = sorted(fitting, key=lambda tile: _time_per_term(matmul, tile[0], tile[1], is_padded))
    height, vectors = matmul.choose("tile", ranked[:TILES_TO_TUNE], ranked[0])
    return height, vectors * lanes_of(matmul)


def time_per_term(height: int, vectors: int) -> float:
    """Of one tile, in the time of one multiply-add."""
    loads = height + vectors
    return max(height * vectors, LOAD_COST * loads, LEAST_ACCUMULATORS) + loads / 4


def _time_per_term(matmul: Matmul, height: int, vectors: int, is_padded: bool) -> float:
    """Over all the tiles. Without padding, those at the edges are smaller."""
    lanes = lanes_of(matmul)
    whole, rest = divmod(tile_count(matmul.j.extent, lanes), vectors)
    widths = [vectors] * whole
    if rest:
        is_narrow = not is_padded or has_narrow_edge(matmul, vectors * lanes)
        widths.append(rest if is_narrow else vectors)
    full, last = divmod(matmul.i.extent, height)
    heights = {height: full + bool(last)} if is_padded or not last else {height: full, last: 1}
    times = (count * time_per_term(rows, one) for rows, count in heights.items() for one in widths)
    if all(length % height == 0 for length in _row_lengths(matmul)):
        return sum(times)
    return sum(times) + matmul.i.extent * len(widths) * ADDRESS_COST / matmul.k.total


def _row_lengths(matmul: Matmul) -> list[int]:
    """Of the image whose pixels i runs over. A tile that stays in one row needs one address."""
    remainders = (node for node in find(matmul.roles.left_operands, Op) if node.name == "%")
    pairs = (node.args for node in remainders)
    return [b for a, b in pairs if isinstance(b, int) and str(a) == matmul.i.axis]


def has_narrow_edge(matmul: Matmul, width: int) -> bool:
    """Whether a row is so few tiles that they are unrolled, and the last has fewer vectors."""
    in_vectors = rounded_up(matmul.j.extent, lanes_of(matmul))
    in_tiles = rounded_up(matmul.j.extent, width)
    return matmul.j.is_fixed and width < in_vectors < in_tiles <= 4 * width


def accumulate_in_registers(
    matmul: Matmul,
    ko: LoopHandle,
    tiles: LoopHandle,
    ii: LoopHandle,
    ji: LoopHandle | None,
    crop: str | None,
) -> BlockHandle:
    """Each iteration of `tiles` sums its part of k in registers, and adds that to the result.

    `ko` runs over those parts, and `ii` and `ji` over one tile. Gives the block that multiplies.
    With no `ji`, the caller gives that block its vectors.
    """
    sch, name = matmul.sch, matmul.block
    partial: BlockHandle = sch.rfactor(ko, 0)
    if crop:
        sch.reverse_compute_inline(crop)
    sch.reverse_compute_at(name, tiles, preserve_unit_loops=True)

    loops = loops_inside(sch, name, tiles)
    by_axis: dict[str | None, LoopHandle] = dict(zip(sch.get(name).bindings, loops, strict=False))
    rows, columns = by_axis.get(matmul.i.axis), by_axis[matmul.j.axis]
    inner = [rows, columns] if rows else [columns]
    sch.reorder(*(loop for loop in loops if loop not in inner), *inner)
    sch.unroll(ii)
    if ji:
        sch.vectorize(ji)
    if rows:
        sch.unroll(rows)
    sch.vectorize(columns)
    with sch.attempt("epilogue"):
        _fuse_epilogue(sch, name, tiles)
    return partial


def prefetch_results(matmul: Matmul, tiles: LoopHandle, may_pay: bool = True) -> None:
    """A tile asks for the memory that its results will go to, and computes them meanwhile.

    So it does for a residual, which its epilogue will add.
    """
    sch = matmul.sch
    *earlier, last = find(sch.get(tiles), Block)
    result_bytes = matmul.i.total * matmul.j.total * last.target.dtype.bytes
    is_large = result_bytes > matmul.target.cache_bytes[1] // 2
    if not matmul.choose("prefetch_result", [False, True], is_large and may_pay):
        return
    residuals = [load for load in reads(last) if variables(load) >= variables(last.target)]
    for buffer in sorted(touched([last.target, *residuals]) - touched(earlier)):
        with sch.attempt("prefetch"):
            sch.prefetch(tiles, buffer, 0)


def _fuse_epilogue(sch: Schedule, block: str, tiles: LoopHandle) -> None:
    """An elementwise consumer takes each tile as soon as it is finished."""
    if (found := elementwise_consumer(sch, block)) is None:
        return
    consumer, load = found
    runs_along_rows = load.indices[-1:] == tuple(map(Var, consumer.bindings))[-1:]
    if runs_along_rows and is_unscheduled(sch, consumer.name):
        isolate(sch, consumer.name)
        sch.reverse_compute_at(consumer.name, tiles, preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(consumer.name)[-1])
