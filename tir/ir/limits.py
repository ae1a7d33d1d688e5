"""Keeps a program and its expressions from growing too large. docs/primitives.md lists the
limits.
"""

import math
from typing import NamedTuple

from tir.errors import ProgramError
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op
from tir.ir.operators import COMPARISONS
from tir.ir.printer import ATOM, PRECEDENCE

MOST_BLOCKS = 20_000
MOST_REDUCTIONS = (
    5  # in one another's terms; each level multiplies the times that the innermost is read
)
MOST_DEPTH, MOST_NODES = 500, 10_000  # of one expression, written out
MOST_BRACKETS = 150  # Python reads no more than 200
MOST_CASES = 128  # of an index, from abs, minimum, maximum and conditionals
MOST_HELPERS = 200  # that call one another


class _Measure(NamedTuple):
    depth: int
    nodes: int
    brackets: int  # how deep they may nest in the printed text
    cases: int  # into which isl would cut it; isl's counter misses most of the time that those take


def check_size(*exprs: Expr) -> None:
    """Refuses an expression past the limits.

    It neither recurses nor visits a shared part twice, so it is safe on any.
    """
    measures: dict[int, _Measure] = {}
    pending = list(exprs)
    while pending:
        node = pending[-1]
        parts = (
            node.args if isinstance(node, Op) else node.indices if isinstance(node, Load) else ()
        )
        if missing := [part for part in parts if id(part) not in measures]:
            pending += missing
            continue
        inner = [measures[id(part)] for part in parts]
        measures[id(pending.pop())] = own = _Measure(
            1 + max((one.depth for one in inner), default=0),
            1 + sum(one.nodes for one in inner),
            max(
                (one.brackets + _is_bracketed(node, at) for at, one in enumerate(inner)), default=0
            ),
            _cases(node, [one.cases for one in inner]),
        )
        is_proved = isinstance(node, Load) or (isinstance(node, Op) and node.name in COMPARISONS)
        for found, most, what in (
            (own.depth, MOST_DEPTH, "nests more than {} deep"),
            (own.nodes, MOST_NODES, "has more than {:,} parts"),
            (own.brackets, MOST_BRACKETS, "needs brackets more than {} deep"),
            (
                max(one.cases for one in inner) if is_proved and inner else 0,
                MOST_CASES,
                "has an index of more than {} cases",
            ),
        ):
            if found > most:
                raise ProgramError(
                    f"an expression {what.format(most)}, which is the limit; keep parts of it in"
                    " temporaries"
                )


def _is_bracketed(node: Expr, at: int) -> bool:
    if not isinstance(node, Op) or node.name not in PRECEDENCE:
        return True
    part, chains = node.args[at], {"select": 2, "**": 1}.get(node.name, 0)
    return isinstance(part, Op) and PRECEDENCE.get(part.name, ATOM) < PRECEDENCE[node.name] + (
        at != chains
    )


def _cases(node: Expr, inner: list[int]) -> int:
    if not isinstance(node, Op) or node.dtype is not index or node.name == "cast":
        return 1
    if node.name == "select":
        return inner[1] + inner[2]
    return math.prod(inner) * (1 + (node.name == "abs")) + (node.name in ("minimum", "maximum"))
