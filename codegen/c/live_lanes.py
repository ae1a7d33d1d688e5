"""How many lanes of each register are ever read. A masked update need not keep the others."""

from collections.abc import Collection

from tir.codegen.nodes import Store
from tir.ir.arith import is_affine, solve
from tir.ir.stmt import Body, For
from tir.ir.traversal import find
from tir.ir.tree import touched


def live_lanes(body: Body, registers: Collection[str]) -> dict[str, int]:
    """Every statement that uses a register is a vectorized loop."""
    counts = dict.fromkeys(registers, 0)
    for loop in find(body, For):
        if loop.kind == "vectorized":
            for name in touched(loop) & counts.keys():
                counts[name] = max(counts[name], _lanes_that_run(loop, name))
    return counts


def _lanes_that_run(loop: For, register: str) -> int:
    count = int(loop.stop)
    match loop.body:
        case [Store(guards=guards)] if register not in touched(guards):
            for test in filter(is_affine, guards):
                match solve(test, loop.var):
                    case (True, int() as stop):
                        count = min(count, stop)
    return count
