"""Turns blocks into stores on the storage that `plan_storage` chose, with checks on the indices
that no proof covers.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tir.analysis.bounds import unproved_accesses
from tir.analysis.facts import Facts, context
from tir.analysis.matching import Match
from tir.analysis.promises import is_same_throughout
from tir.analysis.regions import image
from tir.analysis.sites import element_vars, sites
from tir.codegen.nodes import Call, Let, Prefetch, Store, allocating, under
from tir.codegen.passes.storage import Storage, plan_storage, stored_windows, whole
from tir.errors import TargetLimit
from tir.ir.arith import is_affine, product, row_major, simplify, unravelled
from tir.ir.dtypes import index, truth
from tir.ir.expr import Expr, Load, Op, Var, all_of, conjuncts, const, dtype_of, negate, op, select
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For, Unravel, new_id
from tir.ir.traversal import find, rebuild, rewrite
from tir.ir.tree import (
    all_names,
    block_named,
    claim,
    entry_guards,
    nest,
    paths,
    substitute,
    swap,
    written,
)

T = TypeVar("T")
Scope = Mapping[str, Storage]


def open_blocks(program: Program, matches: Mapping[int, Match]) -> Program:
    """A failed check reports the position of its buffer in `program.buffers`, counted from 1."""
    opener = _Opener(program, matches)
    params = {
        param.name: whole(param)
        for param in (*program.params, *program.constants)
        if isinstance(param, Buffer)
    }
    holes = tuple(
        stmt
        for name in params
        if name in written(program.body)
        for stmt in _fill_holes(program, params[name], opener.taken)
    )
    body = (*holes, *opener.body(program.body, None, params, {}))
    stored = tuple(
        params[param.name].stored if param.name in params else param for param in program.params
    )
    return replace(program, params=stored, temporaries=(), body=body, assumptions=context(program))


class _Opener:
    def __init__(self, program: Program, matches: Mapping[int, Match]) -> None:
        self.matches = matches
        self.same_along = {
            block.name: tuple(
                loop.var
                for loop in path
                if isinstance(loop, For) and loop.axis and is_same_throughout(loop, block, path)
            )
            for block, path in paths(program.body)
            if isinstance(block, Block)
        }
        self.program, self.plan, self.unproved = (
            program,
            plan_storage(program),
            unproved_accesses(program),
        )
        self.taken = all_names(program) | {
            storage.stored.name for group in self.plan.values() for storage in group
        }
        self.extents: dict[str, Expr] = {}  # of the enclosing loops

    def body(
        self, body: Body, loop_id: int | None, scope: Scope, named: Mapping[Expr, Expr]
    ) -> Body:
        """`named` has the variable that stands for each bound that is not affine."""
        own = self.plan.get(loop_id, [])
        inner = {**scope, **{storage.buffer.name: storage for storage in own}}
        result = rebuild(body, lambda stmt: self.statement(stmt, inner, named))
        return allocating((storage.stored for storage in own), result)

    def statement(self, stmt: Stmt, scope: Scope, named: Mapping[Expr, Expr]) -> Body:
        match stmt:
            case Block():
                return (self.store(stmt, scope, named),)
            case Unravel(pieces, names, extents, body):
                position = row_major(map(Var, pieces), [self.extents[piece] for piece in pieces])
                result = self.body(body, stmt.id, scope, named)
                for name, value in reversed(
                    list(zip(names, unravelled(position, extents), strict=True))
                ):
                    result = (Let(name, value, result),)
                return under([op("<", position, product(extents))], result)
        assert isinstance(stmt, For)
        if match := self.matches.get(stmt.id):
            init = swap((replace(stmt, id=new_id()),), block_named(stmt, match.block.name), ())
            return *rebuild(init, lambda one: self.statement(one, scope, named)), self.call(
                match, scope
            )
        return self.loop(stmt, scope, named)

    def call(self, match: Match, scope: Scope) -> Call:
        name, ranges = (
            match.intrinsic.name,
            {var: (0, extent - 1) for var, extent in match.tile.items()},
        )
        if self.unproved[match.block.name]:
            raise TargetLimit(
                f"{name} cannot check indices, and those of block {match.block.name} are not proved"
                " in bounds"
            )
        limits: tuple[Expr, ...] = ()
        for role, load in match.operands.items():
            if match.intrinsic.operand(role).zero_filled:
                storage, limits = scope[load.buffer], self.program.buffers[load.buffer].shape
                if (
                    storage.buffer.layout
                    or any(start != 0 for start in storage.origin)
                    or len(storage.stored.shape) != len(limits)
                ):
                    raise TargetLimit(
                        f"{name} needs {load.buffer} stored whole and row by row, to know where it"
                        " ends"
                    )
        places = {
            role: scope[load.buffer].element(load.indices) for role, load in match.operands.items()
        }
        for role, load in match.operands.items():
            if match.intrinsic.operand(
                role
            ).zero_filled:  # it may run past an extent of 1, so no index may be taken for 0
                places[role] = replace(places[role], indices=load.indices)
        target, *sources = simplify(tuple(places.values()), ranges)
        along, roles, tile = (
            self.same_along[match.block.name],
            tuple(match.operands),
            tuple(match.tile.items()),
        )
        return Call(
            target,
            0,
            match.block.reducer,
            match.guards,
            along,
            name,
            roles,
            tuple(sources),
            tile,
            limits,
        )

    def loop(self, loop: For, scope: Scope, outer: Mapping[Expr, Expr]) -> Body:
        parts = dict.fromkeys(
            part
            for bound in (loop.start, loop.stop)
            for part in _not_affine(_renamed(bound, outer))
        )
        own = {part: Var(claim(f"{loop.var}_bound", self.taken)) for part in parts}
        named = {**outer, **own}
        self.extents[loop.var] = loop.stop
        body = (*self.prefetches(loop, scope), *self.body(loop.body, loop.id, scope, named))
        result: Body = (
            replace(
                loop, start=_renamed(loop.start, named), stop=_renamed(loop.stop, named), body=body
            ),
        )
        for part, var in own.items():
            result = (Let(var.name, self.lowered(part, {}, scope, list(find(part, Load))), result),)
        tests = _renamed(entry_guards(loop), outer) if own else ()
        return under(self.lowered(tests, {}, scope, list(find(tests, Load))), result)

    def store(self, block: Block, scope: Scope, named: Mapping[Expr, Expr]) -> Store:
        unproved, where = self.unproved[block.name], _renamed(block.where, named)
        indices, when = (
            self.lowered(part, block.bindings, scope, unproved)
            for part in (block.target.indices, block.when)
        )
        value = self.lowered(block.value, block.bindings, scope, unproved)
        checks = self.checks(block.target.buffer, indices) if block.target in unproved else []
        guards = conjuncts(*self.lowered(where, {}, scope, list(find(where, Load))), *when, *checks)
        return Store(
            scope[block.target.buffer].element(indices),
            value,
            block.reducer,
            guards,
            self.same_along[block.name],
        )

    def lowered(
        self, root: T, bindings: Mapping[str, Expr], scope: Scope, unproved: Collection[Load]
    ) -> T:
        def visit(node: Any) -> Any:
            new = rebuild(node, visit)
            if isinstance(node, Load):
                element = scope[node.buffer].element(new.indices)
                return (
                    select(
                        all_of(self.checks(node.buffer, new.indices)), element, const(0, node.dtype)
                    )
                    if node in unproved
                    else element
                )
            return bindings.get(node.name, node) if isinstance(node, Var) else new

        opened: T = visit(root)
        return simplify(opened)

    def checks(self, name: str, indices: tuple[Expr, ...]) -> list[Expr]:
        buffers = self.program.buffers
        return [
            Op("check", (one, extent, list(buffers).index(name) + 1), truth)
            for one, extent in zip(indices, buffers[name].shape, strict=True)
        ]

    def prefetches(self, loop: For, scope: Scope) -> Iterator[Prefetch]:
        inside = (
            [
                (site, depth)
                for site in sites(self.program, loop.id)
                if (depth := site.depth_of(loop.id)) is not None
            ]
            if loop.prefetches
            else []
        )
        for name, ahead in loop.prefetches:
            accesses = [
                access for site, _ in inside for access in site.accesses(name) if access.exact
            ]
            if (
                accesses and name in scope
            ):  # otherwise data decides, or the storage is the iteration's own
                windows = stored_windows(
                    scope[name].buffer, accesses, inside[0][0].model.vars[: inside[0][1] + 1]
                )
                later = substitute(
                    tuple(start for start, _ in windows), {loop.var: Var(loop.var) + ahead}
                )
                yield Prefetch(
                    scope[name].at(later), scope[name].box(tuple(extent for _, extent in windows))
                )


@recursive
def _not_affine(expr: Expr) -> list[Expr]:
    """The smallest indices in an index that keep it from being affine."""
    if is_affine(expr):
        return []
    if (
        isinstance(expr, Op)
        and all(dtype_of(arg) is index for arg in expr.args)
        and (parts := [part for arg in expr.args for part in _not_affine(arg)])
    ):
        return parts
    return [expr]


def _renamed(root: T, named: Mapping[Expr, Expr]) -> T:
    return rewrite(root, named.get, Op) if named else root


def _fill_holes(program: Program, storage: Storage, taken: set[str]) -> Body:
    layout, facts = storage.buffer.layout, Facts.of(program)
    if layout is None or layout.pad_value is None:
        return ()
    elements, places, names = facts, facts, element_vars(len(layout.indices))
    for var, extent in zip(layout.vars, storage.buffer.shape, strict=True):
        elements = elements.over(var, 0, extent)
    for var, extent in zip(names, storage.stored.shape, strict=True):
        places = places.over(var, 0, extent)
    loops = [For(claim("hole", taken), 0, extent, ()) for extent in storage.stored.shape]
    at = {var: Var(loop.var) for var, loop in zip(names, loops, strict=True)}
    is_hole = negate(all_of(substitute(image(elements, layout.indices).guards(places), at)))
    return nest(loops, (Store(storage.at(list(at.values())), layout.pad_value, guards=(is_hole,)),))
