"""The statements that only lowered CUDA has.

A kernel is six loops, one for each hardware axis, whose variables have the axes' names. Every
thread runs their body.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tir.codegen.nodes import If, Let, Store
from tir.ir.expr import Expr
from tir.ir.nodes import Stmt
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, Body, For
from tir.ir.traversal import find, variables

AXES = (*BLOCK_AXES[::-1], *THREAD_AXES[::-1])
LANE = "lane"  # the kind of a loop over the threads that share a fragment or an intrinsic
Position = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Barrier(Stmt):
    """Waits for all threads of the block, or for the first `threads`."""

    threads: int = 0
    fence: bool = False  # whether wgmma or TMA reads what was stored before it


@dataclass(frozen=True, slots=True)
class Atomic(Store):
    """An update that other threads may be making to the same element."""


@dataclass(frozen=True, slots=True)
class Across(Store):
    """Combines the values of the threads along `axes`, all of which run it.

    The first of them updates the target.
    """

    axes: tuple[str, ...] = ()
    writers: tuple[Expr, ...] = ()  # the tests that pick that thread
    threads: int = 0  # as for a Barrier


@dataclass(frozen=True, slots=True)
class Shuffle(Store):
    """An update by the value that another lane has: this one's number XOR `distance`.

    The whole warp runs it.
    """

    distance: int = 1


@dataclass(frozen=True, slots=True)
class Producer(Stmt):
    """TMA loads into the next slot of a ring, which a warpgroup of their own issues."""

    ring: str
    stages: int
    body: Body


@dataclass(frozen=True, slots=True)
class Roles(If):
    """Parts a block's first warps from the rest, by `threadIdx.x < threads`. All threads run it."""


def runs_on_threads(loop: Stmt) -> bool:
    return isinstance(loop, For) and (loop.axis in THREAD_AXES or loop.kind == LANE)


def derived_from(root: object, names: set[str]) -> set[str]:
    """These variables, and those that a Let computes from them."""
    found = set(names)
    for let in find(root, Let):
        if variables(let.value) & found:
            found.add(let.var)
    return found


def located(
    body: Body, path: Body = (), position: Position = ()
) -> Iterator[tuple[Stmt, Body, Position]]:
    """Every statement, with its path and its position.

    The path has the statements around it, and the position its number in the body at each depth.
    """
    for at, stmt in enumerate(body):
        yield stmt, path, (*position, at)
        yield from located(getattr(stmt, "body", ()), (*path, stmt), (*position, at))
