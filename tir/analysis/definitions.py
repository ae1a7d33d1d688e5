"""Reads through elementwise temporaries, to the expressions that they hold."""

from collections.abc import Callable

from tir.analysis.fills import writers
from tir.ir.arith import simplify
from tir.ir.expr import Expr, Load, Var
from tir.ir.program import Program
from tir.ir.rounding import as_stored
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite, variables
from tir.ir.tree import buffers_in, holding, reads, substitute, touched

# An axis that the indices do not give. Opening more temporaries may still get rid of it.
UNKNOWN = Var("(unknown)")
MOST_OPENED = 12  # temporaries in one another


def definition(program: Program, load: Load) -> Expr | None:
    """What an element of a temporary was computed as, if its indices alone say that.

    Its inputs may have changed since.
    """
    found = _defined(program, load)
    return None if found is None or UNKNOWN.name in variables(found) else found


def _defined(program: Program, load: Load) -> Expr | None:
    if not program.is_temporary(load.buffer) or len(found := writers(program, load.buffer)) != 1:
        return None
    block = found[0]
    if block.reducer or load.buffer in touched(reads(block)):
        return None
    axes = {
        own.name: index
        for own, index in zip(block.target.indices, load.indices, strict=True)
        if isinstance(own, Var)
    }
    value = substitute(
        as_stored(block.value, load.dtype), dict.fromkeys(block.bindings, UNKNOWN) | axes
    )
    return (
        value if UNKNOWN.name in variables(value) else simplify(value)
    )  # two unknowns must not cancel


def opened(
    program: Program,
    expr: Expr,
    wanted: Callable[[Load], bool] = lambda _: True,
    otherwise: Callable[[Load], Expr | None] = lambda _: None,
    depth: int = MOST_OPENED,
) -> Expr:
    """An expression with the `wanted` loads replaced by their definitions, and so on in those.

    `otherwise` may replace others.
    """

    def rule(load: Load) -> Expr | None:
        if (found := _defined(program, load)) is None or not wanted(load):
            return otherwise(load)
        found = opened(program, found, wanted, otherwise, depth - 1)
        return None if UNKNOWN.name in variables(found) else found

    return rewrite(expr, rule, Load) if depth else expr


def downstream(program: Program, buffers: set[str]) -> set[str]:
    """These buffers, and all that are computed from them."""

    def results(name: str) -> set[str]:
        users = find(holding(program, name), Block)
        return {block.target.buffer for block in users if name in buffers_in(block)}

    return _reachable(buffers, results)


def upstream(program: Program, buffers: set[str]) -> set[str]:
    """These buffers, and all that they are computed from."""
    return _reachable(buffers, lambda name: touched(writers(program, name)))


def _reachable(starts: set[str], neighbours: Callable[[str], set[str]]) -> set[str]:
    found, pending = set(starts), list(starts)
    while pending:
        new = neighbours(pending.pop()) - found
        found |= new
        pending += new
    return found
