"""Finds attention by its structure."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tir.analysis.contraction import contraction_of
from tir.ir.expr import Load, Op
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import path_to, reads, touched, written
from tir.schedule.estimates import likely_work
from tir.schedule.schedule import Schedule

WIDEST_HEAD = 256  # past this, two products around a norm are a model's layers, and faster apart
# Blocks that the search follows back from an operand. A residual connection would otherwise lead it
# through every earlier layer.
MOST_SOURCES = 32
EXPONENTIALS = ("exp", "exp2", "sigmoid")  # what makes weights of scores

# The product that makes the scores, the reductions that normalise them, and the second product.
AttentionBlocks = tuple[Block, ...]


@dataclass(frozen=True)
class Attention:
    """A contraction that reads a function of another one's result, by the names of their blocks."""

    scores: str
    normalisers: tuple[str, ...]  # the reductions in between
    output: str
    refusal: str | None = None  # why it is not fused

    def __repr__(self) -> str:
        chain = " -> ".join((self.scores, *self.normalisers, self.output))
        return f"{chain}: not fused, as {self.refusal}" if self.refusal else f"{chain}: fused"


def each_attention(sch: Schedule) -> Iterator[AttentionBlocks]:
    """Each product that reads an earlier one through an exponential or a reduction.

    All are found in the program as it is at the start.
    """
    search = _Search(sch.program)
    for at, output in enumerate(search.blocks):
        for operand in dict.fromkeys(reads(output)):
            if found := search.attention_behind(at, operand):
                yield found
                break


class _Search:
    """A program's blocks, and for each buffer the positions of those that write and read it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks = list(find(program.body, Block))
        self.writers: dict[str, list[int]] = defaultdict(list)
        self.readers: dict[str, list[int]] = defaultdict(list)
        for at, block in enumerate(self.blocks):
            self.writers[block.target.buffer].append(at)
            for buffer in touched(block.value):
                self.readers[buffer].append(at)

    def attention_behind(self, at: int, operand: Load) -> AttentionBlocks | None:
        """The attention that ends in the block at a position, if an operand holds its weights."""
        output, rank = self.blocks[at], len(variables(operand))
        if not _is_product(output, rank):
            return None
        sources = self._sources(at, operand.buffer, rank)
        between = [block for block in sources if not _is_product(block, rank)]
        products = [block for block in sources if _is_product(block, rank)]
        scores = [block for block in products if len(variables(block.target)) == rank]
        if not scores:
            return None

        weights = written(scores)
        for block in sources:
            if touched(block) & weights:
                weights.add(block.target.buffer)
        # They are not all among the sources: a divisor may be summed after the output.
        positions = sorted({position for buffer in weights for position in self.readers[buffer]})
        readers = [self.blocks[position] for position in positions]
        normalisers = [block for block in readers if block.over and len(block.axes) == rank]

        has_exponential = any(node.name in EXPONENTIALS for node in find([output, *between], Op))
        if has_exponential or (normalisers and self._depth(scores[0]) <= WIDEST_HEAD):
            return scores[0], *normalisers, output
        return None

    def _sources(self, at: int, buffer: str, rank: int) -> list[Block]:
        """The blocks before a position that a buffer is computed from, back to the products."""
        wanted = {buffer}
        found: list[Block] = []
        while len(found) < MOST_SOURCES:
            at = max(self._last_writer(name, before=at) for name in wanted)
            if at < 0:
                break
            found.append(self.blocks[at])
            if not _is_product(self.blocks[at], rank):
                wanted |= touched(reads(self.blocks[at]))
        return found[::-1]

    def _last_writer(self, buffer: str, before: int) -> int:
        """Its position, or -1."""
        earlier = bisect.bisect_left(self.writers[buffer], before)
        return self.writers[buffer][earlier - 1] if earlier else -1

    def _depth(self, product: Block) -> int:
        """How many terms each result of a product has."""
        return likely_work(path_to(self.program, product)[-len(product.over)])


def _is_product(block: Block, rank: int) -> bool:
    """Whether a block is a contraction, with more axes than the scores have."""
    if not block.over or len(block.axes) <= rank:
        return False
    roles = contraction_of(block)
    return roles is not None and bool(roles.left_operands)
