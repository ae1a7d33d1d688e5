"""The forms that a step's arguments and results take for the caller, the primitive and the
trace.
"""

from typing import Any

import numpy as np

from tir.ir.expr import Size
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stmt import Block, For
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.schedule.primitives.padding import PadStages
from tir.targets.intrinsic import Intrinsic

Given = list[
    tuple[str, Any, Any]
]  # each argument's parameter, that parameter's annotation, and its value


def by_position_and_name(
    given: Given, values: list[Any], named: set[str]
) -> tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]:
    """The values to pass by position, and those to pass by name."""
    pairs = [(name, value) for (name, _, _), value in zip(given, values, strict=True)]
    return tuple(value for name, value in pairs if name not in named), tuple(
        pair for pair in pairs if pair[0] in named
    )


def as_traced(value: Any, otherwise: Any) -> Any:
    """An argument as the trace holds it."""
    if isinstance(value, IndexMap):
        return str(value.xla) if value.xla else value
    return value.name if isinstance(value, Buffer) else otherwise


def as_plain(value: Any) -> Any:
    """An argument as immutable Python values."""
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
