"""Converts a step's arguments and results between the caller, the primitive and the trace."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NewType, TypeAlias

import numpy as np

from tir.errors import ScheduleError, unknown
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Size, Value, Var, as_expr
from tir.ir.layouts import index_names
from tir.ir.limits import check_size
from tir.ir.program import Buffer, IndexMap, Program
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import variables
from tir.ir.tree import holding
from tir.schedule.handles import BlockHandle, LoopHandle, as_index
from tir.targets.intrinsic import Intrinsic

# For each argument of a call: its parameter's name, that parameter's annotation, and its value.
Given: TypeAlias = list[tuple[str, Any, Any]]

# For each of some blocks, its name and a function of its axes. The caller gives a dict of lambdas.
Times = NewType("Times", tuple[tuple[str, IndexMap], ...])
# Numbers, of which those that use loops or sizes are functions of the loops that they name.
Extents = NewType("Extents", tuple[Any, ...])

# The annotations of the parameters for which a Schedule finds what a handle or a name refers to.
RESOLVED = (For, Block, Block | For, Buffer, IndexMap, Times, Extents)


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
    for times in values:
        if isinstance(times, tuple):
            names += [pair[0] for pair in times if is_time(pair)]
    return holding(program, *loop_ids, *names) or program.body


def is_time(value: Any) -> bool:
    """Whether a value is an item of `Times`."""
    return isinstance(value, tuple) and tuple(map(type, value)) == (str, IndexMap)


def as_times(given: Any, find_block: Callable[[Any], Block]) -> Times:
    pairs = tuple(given.items()) if isinstance(given, Mapping) else given
    items = pairs if isinstance(pairs, tuple | list) else [None]
    if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        raise ScheduleError(
            f'the times are a dict such as {{"C": lambda i, j: (j, i)}}, not {given!r}'
        )
    times: dict[str, IndexMap] = {}
    for handle, function in pairs:
        block = find_block(handle)
        if block.name in times:
            raise ScheduleError(f"block {block.name} is named twice")
        times[block.name] = _traced_time(block, function)
    return Times(tuple(times.items()))


def _traced_time(block: Block, function: Any) -> IndexMap:
    axes = list(block.bindings)
    if isinstance(function, IndexMap):
        count = len(function.vars)
    elif callable(function):
        count = len(index_names(function, len(axes)))
    else:
        raise ScheduleError(f"the time of block {block.name} is no function, but {function!r}")
    if count != len(axes):
        raise ScheduleError(
            f"block {block.name} has the axes ({', '.join(axes)}), but its time takes {count}"
        )
    if isinstance(function, IndexMap):
        return function
    return IndexMap(tuple(axes), _entries(function(*map(Var, axes))))


def _entries(result: Any) -> tuple[Expr, ...]:
    given = result if isinstance(result, tuple | list) else [result]
    if any(isinstance(entry, bool) for entry in given):
        raise ScheduleError(
            "an entry is just True or False: `==` and `!=` compare how two indices are written, so"
            " use `<`, `<=`, `>` or `>=`"
        )
    entries = tuple(map(as_expr, given))
    check_size(*entries)
    return entries


def as_extents(given: Any) -> Any:
    """What is no list, and each item that is no index, is left for the step to refuse."""

    def as_extent(item: Any) -> Any:
        if isinstance(item, IndexMap):
            return item
        if callable(item):
            names = index_names(item, 0)
            return IndexMap(tuple(names), _entries(item(*map(Var, names))))
        if isinstance(item, LoopHandle | Value):
            return IndexMap(tuple(sorted(variables(as_index(item)))), (as_index(item),))
        return as_plain(item)

    return tuple(map(as_extent, given)) if isinstance(given, tuple | list) else as_plain(given)


def as_traced(kind: Any, value: Any, otherwise: Any) -> Any:
    """An argument as the trace holds it."""
    if kind in (Times, Extents):
        return value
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
    if isinstance(value, BlockHandle | Intrinsic | Size | DType):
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
