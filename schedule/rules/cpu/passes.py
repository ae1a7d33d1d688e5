"""Two passes over one large matrix, of which one sums down its columns, made into one."""

from collections.abc import Iterator

from tir.ir.expr import Load, Var
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, variables
from tir.ir.tree import changed_nests
from tir.schedule.estimates import likely
from tir.schedule.handles import LoopHandle
from tir.schedule.rules.cpu.vectors import vectorize_innermost
from tir.schedule.rules.nests import blocks_in, isolate, loops_by_name, one_proof_budget
from tir.schedule.rules.tile_sizes import even_part
from tir.schedule.schedule import Schedule
from tir.schedule.strides import accesses
from tir.targets.target import Target

ROWS = 4  # that both passes take at once; they share the loads of a vector
PART = 256  # rows that are summed apart from the others, by one thread


def separate(sch: Schedule, cpu: Target, nest: For) -> None:
    """Two sums that already share one pass become neighbouring nests, as `schedule` wants them."""
    sums = [block for block in find(nest, Block) if block.reducer]
    loops = [Var(loop.var) for loop in find(nest, For)]
    if len(sums) != 2 or len(loops) != 2:
        return
    for matrix in set(accesses(sums[0])[1:]) & set(accesses(sums[1])[1:]):
        if list(matrix.indices) in (loops, loops[::-1]) and _is_worth_it(sch, cpu, matrix.buffer):
            if any(_sums_columns(block, matrix) for block in sums):
                for block in sums:
                    isolate(sch, block.name)
                return


def schedule(sch: Schedule, cpu: Target, pair: tuple[For, For]) -> None:
    first, second = (dict(_matrices(nest)) for nest in pair)
    shared = [name for name in first if name in second and _is_worth_it(sch, cpu, name)]
    if not shared:
        return
    names = [blocks_in(nest)[0] for nest in pair]
    loads = first[shared[0]], second[shared[0]]
    sums_columns = [
        _sums_columns(sch.get(name), load) for name, load in zip(names, loads, strict=True)
    ]
    if not any(sums_columns):
        return

    before = sch.program
    size = even_part(likely(sch.program.buffers[shared[0]].shape[0]), PART, ROWS, cpu.threads)
    with one_proof_budget(pair[0]):
        one, other = (
            _in_groups_of_rows(sch, *args, size)
            for args in zip(names, loads, sums_columns, strict=True)
        )
        parts = sch.merge(one[0], other[0])
        sch.merge(one[1], other[1])
        for name in blocks_in(changed_nests(before, sch.program)):
            with sch.attempt("vectors"):
                vectorize_innermost(sch, name)
        if cpu.threads > 1:
            with sch.attempt("threads"):
                sch.parallel(parts)


def _matrices(nest: For) -> Iterator[tuple[str, Load]]:
    """Those that a nest of two loops and one block runs through whole, by name."""
    blocks, loops = list(find(nest, Block)), [Var(loop.var) for loop in find(nest, For)]
    if len(blocks) == 1 and len(loops) == 2:
        for load in accesses(blocks[0]):
            if list(load.indices) in (loops, loops[::-1]):
                yield load.buffer, load


def _is_worth_it(sch: Schedule, cpu: Target, name: str) -> bool:
    """Whether the matrix is too large for level 2, and a few of its rows are not."""
    buffer, room = sch.program.buffers[name], cpu.cache_bytes[1]
    rows, columns = map(likely, buffer.shape)
    row_bytes = columns * buffer.dtype.bytes
    return rows * row_bytes > 2 * room and 256 <= row_bytes <= room // ROWS


def _sums_columns(block: Block, matrix: Load) -> bool:
    return bool(block.reducer) and not variables(matrix.indices[0]) & variables(accesses(block)[0])


def _in_groups_of_rows(
    sch: Schedule, name: str, matrix: Load, sums_columns: bool, size: int
) -> tuple[LoopHandle, LoopHandle]:
    """Gives the loop over the parts, and the one over the groups of rows in a part."""
    rows, columns = (loops_by_name(sch, name)[str(index)] for index in matrix.indices)
    parts, groups, few = sch.split(rows, [None, size // ROWS, ROWS])
    sch.reorder(parts, groups, columns, few)
    if sums_columns:
        sch.rfactor(parts)
    sch.unroll(few)
    sch.vectorize(columns)
    return parts, groups
