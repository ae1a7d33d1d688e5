"""Names what makes loop nests hard for isl, for the error that says it gave up.

isl's work grows exponentially with the divisions and the case splits in one set, and with the
square of the number of blocks that touch one buffer. Nothing here calls isl, which is spent.
"""

import textwrap
from collections import Counter
from collections.abc import Iterator

from tir.ir.arith import is_affine, is_invariant
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find
from tir.ir.tree import Path, paths, substitute, touched, written

DIVISIONS = ("//", "%", ">>")  # each gives a set one more existential variable
CASE_SPLITS = ("minimum", "maximum", "abs", "select", "or", "!=")  # each may double its pieces
CROWD = 8  # blocks on one buffer that are worth a mention
LONGEST_QUOTE = 120


def what_is_hard(nests: Body) -> str:
    """Sentences on the likely causes, with what to try for each."""
    blocks = [(stmt, path) for stmt, path in paths(nests) if isinstance(stmt, Block)]
    if not blocks:
        return "Use fewer // and %, or fewer blocks in one loop."
    causes = [_hardest_block(blocks), _crowded_buffer(nests)]
    return " ".join(filter(None, causes)) or _deepest_block(blocks)


def _hardest_block(blocks: list[tuple[Block, Path]]) -> str | None:
    def hard_operators_of(placed: tuple[Block, Path]) -> set[Op]:
        return _hard_operators([expr for _, expr in _constraints(*placed)])

    block, path = max(blocks, key=lambda placed: len(hard_operators_of(placed)))
    operators = hard_operators_of((block, path))
    if not operators:
        return None
    divisions = sum(one.name in DIVISIONS for one in operators)
    counts, advice = [], []
    if divisions:
        counts.append(f"{divisions} of // and %")
        advice.append("loop over quotients and remainders instead of computing them")
        advice.append("fuse and split less before this")
    if divisions < len(operators):
        counts.append(f"{len(operators) - divisions} of minimum, maximum and other case splits")
        advice.append("give each case a loop of its own")
    role, hardest = max(_constraints(block, path), key=lambda pair: len(_hard_operators(pair[1])))
    quote = textwrap.shorten(str(hardest), LONGEST_QUOTE, placeholder=" ...")
    return (
        f"The likely cause is block {block.name}, which has {' and '.join(counts)}, most of all in"
        f" {role}, `{quote}`; {', or '.join(advice)}."
    )


def _constraints(block: Block, path: Path) -> Iterator[tuple[str, Expr]]:
    """The expressions that isl is given of a block, in the loops' variables, each with its role."""
    parts = substitute((block.target, block.value, block.when), block.bindings)
    for load in find(parts, Load):
        for one in load.indices:
            yield f"an index of {load.buffer}", one
    for test in (*block.where, *parts[2]):
        yield "a guard", test
    for node in find(parts[1], Op):
        if node.name == "select":
            yield "a condition", node.args[0]
    for loop in path:
        if isinstance(loop, For):
            yield f"the start of loop {loop.var}", loop.start
            yield f"the end of loop {loop.var}", loop.stop
    for axis in block.axes:
        yield f"axis {axis.name}", axis.value


def _hard_operators(root: object) -> set[Op]:
    """The distinct divisions and case splits that depend on a loop, and that isl sees."""
    hard = set()
    for node in find(root, Op):
        is_on_indices = node.dtype is index or node.dtype.kind == "b"
        if node.name in (*DIVISIONS, *CASE_SPLITS) and is_on_indices:
            if is_affine(node) and not is_invariant(node):
                hard.add(node)
    return hard


def _crowded_buffer(nests: Body) -> str | None:
    users: Counter[tuple[int, str]] = Counter()  # by the nest's position and the buffer's name
    for at, nest in enumerate(nests):
        outputs = written(nest)
        for block in find(nest, Block):
            users.update((at, name) for name in sorted(touched(block) & outputs))
    for (at, name), count in users.most_common(1):
        nest = nests[at]
        if count >= CROWD and isinstance(nest, For):
            return (
                f"Loop {nest.var} holds {count} blocks that touch {name}, and each pair of them is"
                " compared; put them in several loops, or write repeated statements as a loop."
            )
    return None


def _deepest_block(blocks: list[tuple[Block, Path]]) -> str:
    block, path = max(blocks, key=lambda placed: len(placed[1]))
    return (
        f"No index or guard stands out. There are {len(blocks)} blocks, and the deepest,"
        f" {block.name}, is in {len(path)} loops; use fewer blocks or loops, or several programs."
    )
