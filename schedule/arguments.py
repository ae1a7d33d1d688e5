"""Converts a step's arguments and results between the caller, the primitive and the trace."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tir.errors import ScheduleError, unknown
from tir.ir.expr import Size
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.tree import holding
from tir.schedule.handles import BlockHandle, LoopHandle
from tir.targets.intrinsic import Intrinsic

# For each argument of a call: its parameter's name, that parameter's annotation, and its value.
Given: TypeAlias = list[tuple[str, Any, Any]]

# The annotations of the parameters for which a Schedule finds what a handle or a name refers to.
RESOLVED = (For, Block, Block | For, Buffer, IndexMap)


class Parameters:
    """Those of a primitive, but for the first, which takes the program."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.step = function.__name__
        _, *parameters = inspect.signature(function).parameters.values()
        self.signature = inspect.Signature(parameters)
        self.annotations = typing.get_type_hints(function)
        for name in self.signature.parameters:
            if name not in self.annotations or _hides_resolved(self.annotations[name]):
                raise TypeError(
                    f"parameter {name} of {self.step} must be annotated as For, Block, Block | For,"
                    " Buffer, IndexMap or plain data; take several loops as `*loops: For`"
                )

    def bind(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Given, set[str]]:
        """The arguments of a call, and the parameters that the trace is to pass by name."""
        parameters = self.signature.parameters
        usage = f"{self.step}({', '.join(parameters)})"
        for name in keywords:
            if name not in parameters:
                raise ScheduleError(f"{usage}: {unknown('keyword', name, parameters)}")
        try:
            bound = self.signature.bind(*args, **keywords)
        except TypeError as error:
            raise ScheduleError(f"{usage}: {error}") from None
        given: Given = []
        for name, value in bound.arguments.items():
            is_variadic = parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            values = value if is_variadic else [value]
            given += [(name, self.annotations[name], one) for one in values]
        empty = inspect.Parameter.empty
        optional = {name for name in keywords if parameters[name].default is not empty}
        return given, optional | set(bound.kwargs)


def _hides_resolved(annotation: Any) -> bool:
    """Whether an annotation such as `list[For]` would let a handle through unresolved."""
    if annotation in RESOLVED:
        return False
    return any(part in RESOLVED or _hides_resolved(part) for part in typing.get_args(annotation))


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
        case tuple():
            rebuilt = getattr(made, "_make", tuple)  # a named tuple stays one
            return rebuilt(map(as_handles, made))
    return made
