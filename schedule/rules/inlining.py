"""Inlines an elementwise block where computing its value again costs less than storing it."""

import math

from tir.analysis.contraction import contraction_of
from tir.analysis.frozen import depends_only_on
from tir.ir.expr import Op
from tir.ir.operators import MATH
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import holding, reads, touched
from tir.schedule.estimates import likely
from tir.schedule.rules.nests import is_unscheduled, likely_extent
from tir.schedule.schedule import Schedule
from tir.targets.target import Target

MOST_OPERATIONS = 200  # in a block that inlining makes
MOST_USES_OF_NARROW = 16  # of a weight that is unpacked where it is used


def inline(sch: Schedule, target: Target, block: Block) -> None:
    buffer = block.target.buffer
    if block.reducer or not sch.program.is_temporary(buffer):
        return
    users = find(holding(sch.program, buffer), Block)
    readers = [user for user in users if buffer in touched(reads(user))]
    uses = sum(_elements_read(reader, buffer) for reader in readers)
    if not _is_worth_it(sch, target, block, readers, uses):
        return
    size = max(map(_size, readers), default=0) + uses * _size(block)
    if size <= MOST_OPERATIONS and all(is_unscheduled(sch, reader.name) for reader in readers):
        sch.compute_inline(block.name)


def _elements_read(reader: Block, buffer: str) -> int:
    return len({load for load in reads(reader) if load.buffer == buffer})


def _size(block: Block) -> int:
    return len(list(find(block.value, Op)))


def _is_worth_it(
    sch: Schedule, target: Target, block: Block, readers: list[Block], uses: int
) -> bool:
    operations = [
        node.name
        for node in find(block.value, Op)
        if not node.dtype.weak and node.name not in ("cast", "rounded")
    ]
    products = [reader for reader in readers if contraction_of(reader)]
    if products and depends_only_on(sch.program, block.target.buffer, sch._frozen):
        return _is_best_left_narrow(sch, block, products, bool(operations))
    if products and any(len(variables(one)) > 1 for one in block.target.indices):
        return False  # the product's indices would get quotients and remainders
    if products and target.is_gpu and _narrows_to_operand(block):
        return False
    if not operations:
        return True
    if any(_reads_many_times(sch, reader, block) for reader in readers):
        return False
    if uses <= 1:
        return True
    most_uses = 2 if target.is_gpu else 1  # a GPU has more arithmetic for each byte of traffic
    if not any(name in (*MATH, "/", "//", "%", "**") for name in operations):
        most_uses += 2
    choice = f"{block.name}.inline"
    return bool(sch.sample_categorical([False, True], default=uses <= most_uses, name=choice))


def _narrows_to_operand(block: Block) -> bool:
    """Whether a block stores wider values as the 8 or 16 bits that tensor cores load."""
    size = block.target.dtype.bytes
    return size <= 2 and any(load.dtype.bytes > size for load in reads(block))


def _is_best_left_narrow(
    sch: Schedule, block: Block, products: list[Block], computes: bool
) -> bool:
    """Frozen weights are computed only once. But narrow ones are fetched faster than wide ones."""

    def size(name: str) -> int:
        buffer = sch.program.buffers[name]
        return math.prod(map(likely, buffer.shape)) * buffer.dtype.bytes

    if 1.5 * sum(map(size, touched(block.value))) > size(block.target.buffer):
        return False
    runs = [likely_extent(sch, *sch.get_loops(one.name)) for one in (block, *products)]
    return not computes or max(runs) <= MOST_USES_OF_NARROW * runs[0]


def _reads_many_times(sch: Schedule, reader: Block, producer: Block) -> bool:
    """Whether a reader would compute each of a producer's values again and again."""

    def runs(block: Block) -> int:
        return likely_extent(sch, *sch.get_loops(block.name))

    return runs(reader) > 1.5 * runs(producer) or contraction_of(reader) is not None
