"""Finds attention by its structure."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tir.analysis.contraction import contraction_of
from tir.analysis.definitions import downstream
from tir.ir.expr import Load, Op
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, variables
from tir.ir.tree import path_to, reads, touched, written
from tir.schedule.rules.steps import likely_work

WIDEST_HEAD = 256  # past this, two products around a norm are a model's layers, and faster apart


@dataclass(frozen=True)
class Attention:
    """A contraction that reads a function of another one's result, by the names of their blocks."""

    scores: str
    normalisers: tuple[str, ...]  # the reductions in between
    output: str
    refusal: str | None = None  # why it is not fused

    def __repr__(self) -> str:
        chain = " -> ".join((self.scores, *self.normalisers, self.output))
        return f"{chain}: " + (f"not fused, as {self.refusal}" if self.refusal else "fused")


def candidates(program: Program) -> Iterator[Attention]:
    """Each product with an operand that comes from an earlier product, through an exponential or a
    reduction.
    """
    blocks = list(find(program.body, Block))
    for at, output in enumerate(blocks):
        operands = [
            load
            for load in dict.fromkeys(reads(output))
            if _is_product(output, len(variables(load)))
        ]
        yield from islice(
            filter(None, (_behind(program, blocks, at, operand) for operand in operands)), 1
        )


def _behind(program: Program, blocks: list[Block], at: int, operand: Load) -> Attention | None:
    rank, wanted, between, products = len(variables(operand)), {operand.buffer}, [blocks[at]], []
    for block in reversed(blocks[:at]):
        if block.target.buffer in wanted and _is_product(block, rank):
            products.append(block)
        elif block.target.buffer in wanted:
            wanted |= touched(reads(block))
            between.append(block)
    if not (scores := [block for block in products if len(variables(block.target)) == rank]):
        return None
    weights = wanted & downstream(
        program, written(scores)
    )  # a divisor may be summed beside the output, and not before it
    normalisers = tuple(
        block.name
        for block in blocks
        if block.over and len(block.axes) == rank and touched(block.value) & weights
    )
    has_exponential = any(node.name in ("exp", "exp2") for node in find(between, Op))
    is_near = has_exponential or (normalisers and _depth(program, scores[-1]) <= WIDEST_HEAD)
    return Attention(scores[-1].name, normalisers, blocks[at].name) if is_near else None


def _is_product(block: Block, rank: int) -> bool:
    """Whether a block is a contraction, with more axes than the scores have."""
    return bool(
        block.over
        and len(block.axes) > rank
        and (roles := contraction_of(block))
        and roles.left_operands
    )


def _depth(program: Program, block: Block) -> int:
    return likely_work(path_to(program, block)[-len(block.over)])
