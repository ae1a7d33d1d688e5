"""Traces as JSON. docs/primitives.md gives the format.

Reading one builds plain values, and runs nothing.
"""

import json
import math
from collections.abc import Iterable
from typing import Any

from tir.errors import ProgramError, ScheduleError, suggestion
from tir.ir.expr import Const, Expr, Op, Size, Var, literal, op
from tir.ir.program import IndexMap
from tir.ir.stack import recursive
from tir.ir.stmt import new_id
from tir.schedule.handles import LoopHandle
from tir.text.language import identifier

FORMAT, VERSION = "tir-trace", 1
MOST_NESTED = 100  # lists and objects; a printed trace must stay within what Python reads
MOST_QUOTED = 80  # characters of the input in a message
Fields = tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...], Any]  # of a Step
# The operators that an index map may use, and how many operands each takes.
OPERANDS = {"neg": 1, "abs": 1, "not": 1, "select": 3} | dict.fromkeys(
    "+ - * // % << >> < <= > >= == != and or & | minimum maximum".split(), 2
)


def encode(steps: list[Fields]) -> str:
    numbers: dict[LoopHandle, int] = {}

    def plain(value: Any) -> Any:
        match value:
            case LoopHandle(name):
                return {"loop": numbers.setdefault(value, len(numbers)), "name": name}
            case IndexMap(names, indices):
                return {"vars": names, "indices": list(map(_index_to_json, indices))}
            case float() if not math.isfinite(value):
                return {"float": str(value)}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    rows = []
    for name, args, keywords, made in steps:
        row = {"step": name, "args": plain(args)}
        row["keywords"] = {key: plain(one) for key, one in keywords}
        row["loops"] = plain(made)
        rows.append(json.dumps(row))
    lines = ",\n".join(rows)  # a step on each
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [\n{lines}\n]}}\n'


@recursive
def _index_to_json(index: Expr) -> Any:
    match index:
        case Var(name) | Size(name):
            return {"var" if isinstance(index, Var) else "size": name}
        case Op(name, args):
            return [name, *map(_index_to_json, args)]
    return index.value if isinstance(index, Const) else index


def decode(text: str | bytes, names: frozenset[str]) -> list[Fields]:
    """`names` are those that a step may have."""
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")  # the byte order mark that some editors write
    try:
        rows = _rows_of(json.loads(text))
        _check_depth(rows)
        reader = _Reader(names)
        return [reader.step(number, row) for number, row in enumerate(rows, 1)]
    except (ValueError, TypeError, RecursionError, ProgramError) as error:
        raise ScheduleError(f"this is not a trace: {error}") from None


def _rows_of(document: Any) -> list[Any]:
    match document:
        case {"format": "tir-trace", "version": int(version)} if version != VERSION:
            raise ScheduleError(
                f"this trace has version {version} of the format, and this release reads up to"
                f" {VERSION}; upgrade it"
            )
        case {"format": "tir-trace", "version": int(), "steps": list(rows)}:
            return rows
    raise ValueError(f'it must be an object with "format": "{FORMAT}", a "version" and "steps"')


def _check_depth(rows: list[Any]) -> None:
    level = rows
    for _ in range(MOST_NESTED):
        level = [child for item in level for child in _children(item)]
    if level:
        raise ValueError(f"it nests more than {MOST_NESTED} deep")


def _children(item: Any) -> Iterable[Any]:
    if isinstance(item, dict):
        return item.values()
    return item if isinstance(item, list) else ()


def _excerpt(item: Any) -> str:
    return json.dumps(item)[:MOST_QUOTED]


class _Reader:
    """Reads steps in order, as a later one refers by number to the loops that earlier ones gave."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names
        self.loops: dict[int, LoopHandle] = {}

    def step(self, number: int, row: Any) -> Fields:
        match row:
            case {"step": str(name)} if name not in self.names:
                advice = suggestion(name, sorted(self.names))
                quoted = repr(name[:MOST_QUOTED])
                raise ValueError(f"step {number} is not a primitive: {quoted}{advice}")
            case {"step": str(name), "args": list(args), "keywords": dict(named), "loops": made}:
                positional = self.value(args)
                keywords = tuple(zip(_distinct(named), self.value([*named.values()]), strict=True))
                if isinstance(made, list) and any(isinstance(one, list) for one in made):
                    raise ValueError(f"step {number} gives a list of lists")
                return name, positional, keywords, self.value(made, is_made=True)
        raise ValueError(f"step {number} is not a primitive with its arguments: {_excerpt(row)}")

    def value(self, item: Any, is_made: bool = False) -> Any:
        """With `is_made`, it is what a step gives: only loops, which may be new."""
        match item:
            case {"loop": int(number), "name": name} if is_made or number in self.loops:
                return self.loops.setdefault(number, LoopHandle(identifier(name), new_id()))
            case list():
                return tuple(self.value(one, is_made) for one in item)
            case _ if is_made:
                pass
            case {"vars": list(own), "indices": list(indices)}:
                return IndexMap(_distinct(own), tuple(map(_index_from_json, indices)))
            case {"float": "inf" | "-inf" | "nan" as spelled}:
                return float(spelled)
            case None | int() | float() | str():
                return item
        raise ValueError(f"{_excerpt(item)} is no value, or a loop that no earlier step gives")


def _distinct(given: Iterable[Any]) -> tuple[str, ...]:
    names = tuple(map(identifier, given))
    if len(set(names)) < len(names):
        raise ValueError(f"a name is repeated in {', '.join(names)}")
    return names


@recursive
def _index_from_json(item: Any) -> Expr:
    match item:
        case int():
            return literal(item)
        case {"var": name}:
            return Var(identifier(name))
        case {"size": name}:
            return Size(identifier(name))
        case [str(name), *args] if OPERANDS.get(name) == len(args):
            return op(name, *map(_index_from_json, args))
    raise ValueError(f"{_excerpt(item)} is no index")
