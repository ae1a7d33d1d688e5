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
Fields = tuple[str, tuple[Any, ...], tuple[tuple[str, Any], ...], Any]  # of a Step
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

    rows = [
        json.dumps(
            {
                "step": name,
                "args": plain(args),
                "keywords": {key: plain(one) for key, one in keywords},
                "loops": plain(made),
            }
        )
        for name, args, keywords, made in steps
    ]
    return (
        f'{{"format": "{FORMAT}", "version": {VERSION}, "steps": [\n' + ",\n".join(rows) + "\n]}\n"
    )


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
    try:
        return _decode(
            json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text), names
        )
    except (ValueError, TypeError, RecursionError, ProgramError) as error:
        raise ScheduleError(f"this is not a trace: {error}") from None


def _decode(document: Any, names: frozenset[str]) -> list[Fields]:
    match document:
        case {"format": "tir-trace", "version": int(version)} if version != VERSION:
            raise ScheduleError(
                f"this trace has version {version} of the format, and this release reads up to"
                f" {VERSION}; upgrade it"
            )
        case {"format": "tir-trace", "version": int(), "steps": list(rows)}:
            pass
        case _:
            raise ValueError(
                f'it must be an object with "format": "{FORMAT}", a "version" and "steps"'
            )
    level = rows
    for _ in range(MOST_NESTED):
        level = [
            one
            for item in level
            if isinstance(item, list | dict)
            for one in (item.values() if isinstance(item, dict) else item)
        ]
    if level:
        raise ValueError(f"it nests more than {MOST_NESTED} deep")
    loops: dict[int, LoopHandle] = {}

    def value(item: Any, is_made: bool = False) -> Any:
        match item:
            case {"loop": int(number), "name": name} if is_made or number in loops:
                return loops.setdefault(number, LoopHandle(identifier(name), new_id()))
            case list():
                return tuple(value(one, is_made) for one in item)
            case _ if is_made:
                pass
            case {"vars": list(own), "indices": list(indices)}:
                return IndexMap(_distinct(own), tuple(map(_index_from_json, indices)))
            case {"float": "inf" | "-inf" | "nan" as spelled}:
                return float(spelled)
            case None | int() | float() | str():
                return item
        raise ValueError(
            f"{json.dumps(item)[:80]} is no value, or a loop that no earlier step gives"
        )

    steps = []
    for number, row in enumerate(rows, 1):
        match row:
            case {
                "step": str(name),
                "args": list(args),
                "keywords": dict(keywords),
                "loops": made,
            } if name in names:
                given = (
                    value(args),
                    tuple(zip(_distinct(keywords), map(value, keywords.values()), strict=True)),
                )
                if isinstance(made, list) and any(isinstance(one, list) for one in made):
                    raise ValueError(f"step {number} gives a list of lists")
                steps.append((name, *given, value(made, is_made=True)))
            case {"step": str(name)} if name not in names:
                advice = suggestion(name, sorted(names))
                raise ValueError(f"step {number} is not a primitive: {name[:80]!r}{advice}")
            case _:
                raise ValueError(
                    f"step {number} is not a primitive with its arguments: {json.dumps(row)[:80]}"
                )
    return steps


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
    raise ValueError(f"{json.dumps(item)[:80]} is no index")
