"""Converts a step's arguments and results between the caller, the primitive and the trace."""

from typing import Any, TypeAlias

import numpy as np

from tir.ir.expr import Size
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.tree import holding
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.primitives.stages import PadStages
from tir.targets.intrinsic import Intrinsic

# For each argument of a call: its parameter's name, that parameter's annotation, and its value.
Given: TypeAlias = list[tuple[str, Any, Any]]


def by_position_and_name(
    given: Given, values: list[Any], named: set[str]
) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]:
    """The values to pass by position, and those to pass by name."""
    pairs = [(name, value) for (name, _, _), value in zip(given, values, strict=True)]
    positional = tuple(value for name, value in pairs if name not in named)
    keywords = tuple((name, value) for name, value in pairs if name in named)
    return positional, keywords


def nests_named(program: Program, values: list[Any]) -> Body:
    """The nests that hold the loops, blocks and buffers among a step's arguments, or else all."""
    loop_ids = [value.id for value in values if isinstance(value, For)]
    names = [value.name for value in values if isinstance(value, Block | Buffer)]
    return holding(program, *loop_ids, *names) or program.body


def as_traced(value: Any, otherwise: Any) -> Any:
    """An argument as the trace holds it."""
    if isinstance(value, IndexMap):
        return str(value.xla) if value.xla else value
    return value.name if isinstance(value, Buffer) else otherwise


def as_plain(value: Any) -> Any:
    """An argument as immutable Python values. A dict becomes a tuple of pairs."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        value = tuple(value.items())
    if isinstance(value, Program):
        return str(value)
    if isinstance(value, BlockHandle | Intrinsic | Size):
        return value.name
    return tuple(map(as_plain, value)) if isinstance(value, list | tuple) else value


def as_handles(made: Any) -> Any:
    """The loops and blocks that a primitive made, as the caller gets them."""
    match made:
        case For():
            return LoopHandle(made.var, made.id)
        case Block():
            return BlockHandle(made.name)
        case list():
            return list(map(as_handles, made))
        case PadStages():
            return PadStages(*map(as_handles, made))
    return made
