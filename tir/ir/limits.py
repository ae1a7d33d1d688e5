"""Keeps a program and its expressions from growing too large.

docs/primitives.md lists the limits.
"""

import math
from typing import Any, NamedTuple

from tir.errors import ProgramError
from tir.ir.dtypes import index
from tir.ir.expr import Expr, Load, Op
from tir.ir.nodes import memo_of
from tir.ir.operators import COMPARISONS
from tir.ir.printer import ATOM, PRECEDENCE

MOST_BLOCKS = 20_000
# In one another's terms. Each level multiplies the times that the innermost is read.
MOST_REDUCTIONS = 5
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
    pending = [expr for expr in exprs if not _known_measure(expr)]
    while pending:
        node = pending[-1]
        parts = _parts(node)
        if missing := [part for part in parts if not _known_measure(part)]:
            pending += missing
        else:
            memo_of(pending.pop())[_Measure] = _measured(node, list(map(_known_measure, parts)))


def _known_measure(node: Expr) -> Any:
    """None until the node has been found within the limits."""
    return _measured(node, []) if isinstance(node, int) else memo_of(node).get(_Measure)


def _parts(node: Expr) -> tuple[Expr, ...]:
    if isinstance(node, Op):
        return node.args
    return node.indices if isinstance(node, Load) else ()


def _measured(node: Expr, inner: list[_Measure]) -> _Measure:
    """A node's measure, given those of its parts. It raises if that is past a limit."""
    depth = 1 + max((part.depth for part in inner), default=0)
    nodes = 1 + sum(part.nodes for part in inner)
    nesting = [part.brackets + _is_bracketed(node, at) for at, part in enumerate(inner)]
    brackets, cases = max(nesting, default=0), [part.cases for part in inner]
    goes_to_isl = isinstance(node, Load) or (isinstance(node, Op) and node.name in COMPARISONS)
    if depth > MOST_DEPTH:
        fault = f"nests more than {MOST_DEPTH} deep"
    elif nodes > MOST_NODES:
        fault = f"has more than {MOST_NODES:,} parts"
    elif brackets > MOST_BRACKETS:
        fault = f"needs brackets more than {MOST_BRACKETS} deep"
    elif goes_to_isl and max(cases, default=0) > MOST_CASES:
        fault = f"has an index of more than {MOST_CASES} cases"
    else:
        return _Measure(depth, nodes, brackets, _cases(node, cases))
    advice = "keep parts of it in temporaries"
    raise ProgramError(f"an expression {fault}, which is the limit; {advice}")


def _is_bracketed(node: Expr, at: int) -> bool:
    """Whether the printer puts brackets around one of a node's parts."""
    if not isinstance(node, Op) or node.name not in PRECEDENCE:
        return True
    part = node.args[at]
    if not isinstance(part, Op):
        return False
    # On one side, an operator needs no brackets around another of its own rank.
    chaining_side = {"select": 2, "**": 1}.get(node.name, 0)
    least = PRECEDENCE[node.name] if at == chaining_side else PRECEDENCE[node.name] + 1
    return PRECEDENCE.get(part.name, ATOM) < least


def _cases(node: Expr, inner: list[int]) -> int:
    if not isinstance(node, Op) or node.dtype is not index or node.name == "cast":
        return 1
    if node.name == "select":
        return inner[1] + inner[2]
    cases = math.prod(inner)
    if node.name == "abs":
        return 2 * cases
    return cases + 1 if node.name in ("minimum", "maximum") else cases
