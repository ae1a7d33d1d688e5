"""Loops that run through executions in the order of their times, from isl's AST generator.

Nothing here is trusted: the gate proves the loops like any others.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.facts import Facts
from tir.analysis.formula import (
    IN,
    Relation,
    all_hold,
    atom,
    coalesced,
    equal,
    isl,
    named,
    relation,
)
from tir.analysis.origins import primed_names
from tir.analysis.sites import Model
from tir.analysis.witness import Witness
from tir.ir.arith import at_least_zero, sides, simplify, slack
from tir.ir.expr import Expr, Op, Var, all_of, any_of, conjuncts, negate, op, select
from tir.ir.stmt import Axis, Block, Body, For
from tir.ir.tree import claim, substitute

_OPERATION = isl.ast_expr_op_type
_OPERATORS = {
    _OPERATION.add: "+",
    _OPERATION.sub: "-",
    _OPERATION.mul: "*",
    _OPERATION.div: "//",  # it leaves no remainder
    _OPERATION.fdiv_q: "//",
    _OPERATION.pdiv_q: "//",
    _OPERATION.pdiv_r: "%",
    _OPERATION.zdiv_r: "%",  # it is only compared with 0
    _OPERATION.min: "minimum",
    _OPERATION.max: "maximum",
    _OPERATION.eq: "==",
    _OPERATION.le: "<=",
    _OPERATION.lt: "<",
    _OPERATION.ge: ">=",
    _OPERATION.gt: ">",
}


@dataclass(frozen=True, eq=False)
class Timed:
    """Some executions of a block, and their times. The outermost `depth` loops stay around them."""

    model: Model
    depth: int
    tests: tuple[Expr, ...]  # that pick the executions; written in the old loops, as is `time`
    time: tuple[Expr, ...]
    loop_names: tuple[str, ...]  # for a loop over each entry of the time

    @property
    def vars(self) -> list[str]:
        return self.model.vars[self.depth :]

    @functools.cached_property
    def times(self) -> Relation:
        entries = [f"%{at}" for at in range(len(self.time))]
        points = all_hold((*self.tests, *equal(entries, self.time)), self.model.domain)
        return coalesced(relation(points, self.vars, entries))


@dataclass(frozen=True)
class Placed:
    """A block in the new loops."""

    name: str
    origin: str
    old_loops: dict[str, Expr]  # written in the new ones


def shared_time(parts: Sequence[Timed]) -> str | None:
    """Two executions that have one time, in words."""
    for at, first in enumerate(parts):
        for second in parts[at:]:
            pairs = first.times.apply_range(second.times.reverse())
            if second is first:
                pairs = pairs.intersect(isl.Map.lex_lt(pairs.get_space().domain()))
            if pairs.is_empty():
                continue
            primed = dict(zip(second.vars, primed_names(second.vars), strict=True))
            witness = Witness(named(pairs, first.vars, list(primed.values())))
            other = substitute(second.model.block, {var: Var(new) for var, new in primed.items()})
            both = (_execution(witness, block) for block in (first.model.block, other))
            time = tuple(map(witness.value, first.time))
            return f"{witness.sizes()}{' and '.join(both)} would both have the time {time}."
    return None


def _execution(witness: Witness, block: Block) -> str:
    axes = ", ".join(f"{axis.name}={witness.value(axis.value)}" for axis in block.axes)
    return f"block {block.name} at ({axes})" if axes else f"block {block.name}"


def scanned(
    parts: Sequence[Timed], facts: Facts, loop_names: Collection[str], block_names: set[str]
) -> tuple[Body, list[Placed]]:
    """New loops around the parts, for a place where the facts hold. All times have one length.

    The loops avoid `loop_names`. A block's second copy claims a name from `block_names`.
    """
    schedule = isl.UnionMap("{}")
    for number, part in enumerate(parts):
        schedule = schedule.union(
            isl.UnionMap.from_map(part.times.set_tuple_name(IN, f"S{number}"))
        )
    length = len(parts[0].time)
    iterators = isl.IdList.alloc(isl.DEFAULT_CONTEXT, length)
    for at in range(length):
        iterators = iterators.add(isl.Id(f"%{at}"))
    # "atomic" asks for one copy of each statement, under guards if need be.
    entries = ", ".join(f"t{at}" for at in range(length))
    options = isl.UnionMap(f"{{ [{entries}] -> atomic[level] }}")
    build = isl.AstBuild.from_context(facts.formula).set_iterators(iterators).set_options(options)
    reader = _Reader(parts, block_names)
    scope = _Scope({}, frozenset(loop_names), ())
    body = reader.body(build.node_from_schedule_map(schedule), scope)
    for part in parts:
        if all(one.origin != part.model.block.name for one in reader.placed):
            # It never runs at these sizes, but later steps may still name it.
            block = reader.block(part, [0] * len(part.vars), scope)
            body += (For(claim("never", set(loop_names)), 0, 0, (block,)),)
    return body, reader.placed


@dataclass(frozen=True)
class _Scope:
    iterators: dict[str, Expr]  # the value of each of isl's
    taken: frozenset[str]
    guards: tuple[Expr, ...]

    def under(self, test: Expr) -> _Scope:
        return replace(self, guards=conjuncts(*self.guards, test))


class _Reader:
    """Turns isl's AST into statements."""

    def __init__(self, parts: Sequence[Timed], block_names: set[str]) -> None:
        self.parts, self.block_names = parts, block_names
        self.placed: list[Placed] = []

    def body(self, node: Any, scope: _Scope) -> Body:
        match node.get_type():
            case isl.ast_node_type.block:
                return tuple(stmt for child in _children(node) for stmt in self.body(child, scope))
            case isl.ast_node_type.if_:
                test = _expression(node.if_get_cond(), scope)
                then, *otherwise = _children(node)
                body = self.body(then, scope.under(test))
                for branch in otherwise:
                    body += self.body(branch, scope.under(negate(test)))
                return body
            case isl.ast_node_type.for_:
                return self.loop(node, scope)
        call = node.user_get_expr()
        values = [_expression(call.op_get_arg(at), scope) for at in range(1, call.op_get_n_arg())]
        return (self.block(self.parts[_part_number(call)], values, scope),)

    def loop(self, node: Any, scope: _Scope) -> Body:
        iterator = node.for_get_iterator().id_get_id().get_name()
        start = _expression(node.for_get_init(), scope)
        if node.for_is_degenerate():
            once = replace(scope, iterators={**scope.iterators, iterator: start})
            return self.body(node.for_get_body(), once)

        condition = node.for_get_cond()
        stop = _expression(condition.op_get_arg(1), scope)
        if condition.op_get_type() == _OPERATION.le:
            stop = _plus_one(stop)
        wanted = self.parts[_first_part(node)].loop_names[int(iterator.removeprefix("%"))]
        var = claim(wanted, set(scope.taken))
        value: Expr = Var(var)
        step = node.for_get_inc().int_get_val().to_python()
        if step != 1:
            value, start, stop = start + value * step, 0, simplify((stop - start - 1) // step + 1)
        inside = _Scope({**scope.iterators, iterator: value}, scope.taken | {var}, scope.guards)
        return (For(var, start, stop, self.body(node.for_get_body(), inside)),)

    def block(self, part: Timed, values: Sequence[Expr], scope: _Scope) -> Block:
        old_loops = dict(zip(part.vars, values, strict=True))
        old = part.model.block
        is_first = all(one.origin != old.name for one in self.placed)
        name = old.name if is_first else claim(old.name, self.block_names)
        self.placed.append(Placed(name, old.name, old_loops))
        axes = [Axis(axis.name, simplify(substitute(axis.value, old_loops))) for axis in old.axes]
        return replace(old, name=name, axes=tuple(axes), where=scope.guards)


def _children(node: Any) -> list[Any]:
    match node.get_type():
        case isl.ast_node_type.block:
            children = node.block_get_children()
            return [children.get_at(at) for at in range(children.n_ast_node())]
        case isl.ast_node_type.if_ if node.if_has_else_node():
            return [node.if_get_then_node(), node.if_get_else_node()]
        case isl.ast_node_type.if_:
            return [node.if_get_then_node()]
    return [node.for_get_body()]


def _first_part(node: Any) -> int:
    while node.get_type() != isl.ast_node_type.user:
        node = _children(node)[0]
    return _part_number(node.user_get_expr())


def _part_number(call: Any) -> int:
    return int(call.op_get_arg(0).id_get_id().get_name().removeprefix("S"))


def _plus_one(last: Expr) -> Expr:
    if isinstance(last, Op) and last.name == "minimum":
        return op("minimum", *map(_plus_one, last.args))
    return simplify(last + 1)


def _expression(node: Any, scope: _Scope) -> Expr:
    match node.get_type():
        case isl.ast_expr_type.int:
            return int(node.int_get_val().to_python())
        case isl.ast_expr_type.id:
            name = node.id_get_id().get_name()
            return scope.iterators[name] if name in scope.iterators else atom(name)
    args = [_expression(node.op_get_arg(at), scope) for at in range(node.op_get_n_arg())]
    match node.op_get_type():
        case _OPERATION.minus:
            return simplify(-args[0])
        case _OPERATION.and_ | _OPERATION.and_then:
            return all_of(args)
        case _OPERATION.or_ | _OPERATION.or_else:
            return any_of(args)
        case _OPERATION.cond | _OPERATION.select:
            return select(*args)
    result = functools.reduce(functools.partial(op, _OPERATORS[node.op_get_type()]), args)
    if (room := slack(result)) is not None:
        result = at_least_zero(room)
    elif isinstance(result, Op) and result.name == "==":
        result = op("==", *sides(args[0] - args[1]))
    return simplify(result)
