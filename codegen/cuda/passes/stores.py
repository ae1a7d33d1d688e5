"""Refuses a TMA store whose order could matter."""

from collections.abc import Mapping

from tir.analysis.matching import Match
from tir.analysis.regions import writes_once
from tir.errors import TargetLimit
from tir.ir.program import Program
from tir.ir.stmt import Block, For
from tir.ir.traversal import find
from tir.ir.tree import path_to, touched


def check_tma_stores(program: Program, matches: Mapping[int, Match]) -> None:
    """Its kernel waits only until it has read shared memory, and not until it has written."""
    for match in matches.values():
        if match.intrinsic.completion != "store":
            continue
        block, name = match.block, match.block.target.buffer
        loops = [loop for loop in path_to(program, block) if isinstance(loop, For)]
        on_host = next((at for at, loop in enumerate(loops) if loop.axis), None)
        kernel = program.body if on_host is None else loops[on_host]
        users = [user for user in find(kernel, Block) if name in touched(user)]
        if len(users) > 1 or not writes_once(program, block.name, on_host or 0):
            raise TargetLimit(
                f"a TMA store may land as late as its kernel's end, so block {block.name} must"
                f" write each element of {name} once, and nothing else there may use {name}"
            )
