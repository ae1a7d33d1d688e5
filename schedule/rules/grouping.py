"""Cuts a large program into groups of nests, so that the rules see each distinct group once.

Nothing is fused across a cut. So a cut goes before a product, whose operands must be complete
anyway, and the layers of a network are all cut alike. The exception is a chain of layers on images
that are too large for the cache, which the rules compute strip by strip.
"""

import bisect
import itertools
import math
from collections.abc import Hashable

from tir.analysis.groups import Group, cut_to_size, equal_groups, group_at, lifetimes, possible_cuts
from tir.ir.expr import Op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import reads, touched, written
from tir.schedule.rules.attention_search import EXPONENTIALS

MOST_UNGROUPED = 48  # blocks in a program that the rules see whole
LONGEST = 32  # nests in a group, if there is a place to cut it


def kinds_of_groups(
    program: Program, by_parts: bool, largest_image: float = math.inf
) -> list[list[Group]]:
    """Lists of equal groups, which cover the program. There are none if it is to stay whole.

    With `by_parts`, groups are equal even if they use different parts of a buffer. A product that
    is the last to read an image of more bytes than `largest_image` stays with what writes that.
    """
    if sum(1 for _ in find(program.body, Block)) <= MOST_UNGROUPED:
        return []
    possible = sorted(set(possible_cuts(program)) - _inside_attention(program))
    ends = {0, len(program.body), *_before_products(program, largest_image).intersection(possible)}
    cuts = [0]
    kinds: dict[Hashable, int] = {}
    for end in sorted(ends)[1:]:
        while cut := _cut_in_long_run(program, range(cuts[-1], end), possible, kinds):
            cuts.append(cut)
        cuts.append(end)
    if len(cuts) == 2:
        return []
    crop = cut_to_size if by_parts else None
    spans = itertools.starmap(range, itertools.pairwise(cuts))
    return equal_groups(group_at(program, span, crop) for span in spans)


def _is_product(block: Block) -> bool:
    """Whether a reduction uses each element of some operand for several results."""
    spatial = variables(block.target)
    reducing = set(block.bindings) - spatial
    if not block.reducer or not reducing:
        return False
    return any(variables(load) & reducing and spatial - variables(load) for load in reads(block))


def _before_products(program: Program, largest_image: float) -> set[int]:
    """The places before each product, and before the nests that only prepare it."""
    found = set()
    for at, nest in enumerate(program.body):
        if any(map(_is_product, find(nest, Block))) and _image_ending(program, at) <= largest_image:
            start = at
            while start and _prepares(program.body[start - 1], nest):
                start -= 1
            found.add(start)
    return found


def _image_ending(program: Program, at: int) -> int:
    """The bytes of the largest temporary of four dimensions that this nest is the last to use."""
    names = filter(program.is_temporary, touched(program.body[at]))
    ending = [program.buffers[name] for name in names if lifetimes(program)[name][-1] == at]
    images = [one for one in ending if len(one.shape) == 4 and not size_names(one)]
    return max((math.prod(map(int, one.shape)) * one.dtype.bytes for one in images), default=0)


def _prepares(earlier: Stmt, product: Stmt) -> bool:
    """Whether a nest only fills or copies what a product uses."""
    for block in find(earlier, Block):
        computes = any(
            not node.dtype.weak and node.name not in ("cast", "select")
            for node in find(block.value, Op)
        )
        if block.reducer or computes:
            return False
    return written(earlier) <= touched(product)


def _inside_attention(program: Program) -> set[int]:
    """The places between a product and another that reads exponentials of its results."""
    inside: set[int] = set()
    product_of: dict[str, int] = {}  # by buffer: the nest of the last product that it comes from
    exponentiated: dict[str, int] = {}  # the same, for those with an exponential on the way
    for at, nest in enumerate(program.body):
        for block in find(nest, Block):
            inputs, output = touched(reads(block)), block.target.buffer
            product = max((product_of.get(name, -1) for name in inputs), default=-1)
            scores = max((exponentiated.get(name, -1) for name in inputs), default=-1)
            if any(node.name in EXPONENTIALS for node in find(block.value, Op)):
                scores = product
            if _is_product(block):
                if scores >= 0 and at - scores <= LONGEST:
                    inside.update(range(scores + 1, at + 1))
                product, scores = at, -1
            product_of[output], exponentiated[output] = product, scores
    return inside


def _cut_in_long_run(
    program: Program, run: range, possible: list[int], kinds: dict[Hashable, int]
) -> int | None:
    """Where to end the first group of a run of nests, if that is too long.

    The cut goes before the kind of nest that was seen first, so if the nests repeat, the groups do
    too. `kinds` numbers the forms seen so far.
    """
    if len(run) <= LONGEST:
        return None
    low = bisect.bisect_left(possible, run.start + LONGEST // 2)
    high = max(bisect.bisect_right(possible, run.start + LONGEST), low + 1)
    choices = []
    for start, stop in itertools.pairwise(possible[low : high + 1]):
        if start < run.stop:
            form = group_at(program, range(start, stop), cut_to_size).form
            choices.append((kinds.setdefault(form.key, len(kinds)), start))
    return min(choices)[1] if choices else None
