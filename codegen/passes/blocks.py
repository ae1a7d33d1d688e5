"""Turns blocks into stores on the storage that `plan_storage` chose.

An index that no proof keeps in bounds gets a check.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tir.analysis.bounds import unproved_accesses
from tir.analysis.facts import Facts, context
from tir.analysis.matching import Match
from tir.analysis.regions import image
from tir.analysis.sites import element_vars, sites
from tir.analysis.structure import is_same_throughout
from tir.codegen.nodes import Call, Let, Prefetch, Store, allocating, under
from tir.codegen.passes.prefetches import with_prefetch
from tir.codegen.passes.storage import (
    Storage,
    plan_storage,
    stored_constants,
    stored_windows,
    whole,
)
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
from tir.targets.intrinsic import Requirements

T = TypeVar("T")
Scope = Mapping[str, Storage]
Plan = dict[int | None, list[Storage]]


def open_blocks(program: Program, matches: Mapping[int, Match]) -> Program:
    """A failed check reports the position of its buffer in `program.buffers`, counted from 1."""
    opener = _Opener(program, matches)
    given = [one for one in (*program.params, *program.constants) if isinstance(one, Buffer)]
    scope = {buffer.name: whole(buffer) for buffer in given}
    outputs = written(program.body)
    body: Body = ()
    for name, storage in scope.items():
        if name in outputs:
            body += _fill_holes(program, storage, opener.taken)
    body += opener.body(program.body, None, scope, {})
    params = tuple(scope[one.name].stored if one.name in scope else one for one in program.params)
    opened = replace(program, params=params, temporaries=(), constants=stored_constants(program))
    return replace(opened, body=body, assumptions=context(program))


def _knows_its_end(needs: Requirements) -> bool:
    return needs.zero_filled or needs.clipped


def _whole_where_needed(plan: Plan, matches: Mapping[int, Match]) -> Plan:
    """A temporary is not shrunk if an instruction compares indices with its shape."""
    names = {
        load.buffer
        for match in matches.values()
        for role, load in match.operands.items()
        if _knows_its_end(match.intrinsic.operand(role))
    }

    def kept(storage: Storage) -> Storage:
        is_needed = storage.buffer.name in names and storage.buffer.scope == "global"
        return replace(whole(storage.buffer), name=storage.name) if is_needed else storage

    return {home: list(map(kept, group)) for home, group in plan.items()}


class _Opener:
    def __init__(self, program: Program, matches: Mapping[int, Match]) -> None:
        self.program, self.matches = program, matches
        self.plan = _whole_where_needed(plan_storage(program), matches)
        self.unproved = unproved_accesses(program)
        self.numbers = {name: number for number, name in enumerate(program.buffers, 1)}
        self.taken = all_names(program)
        self.taken.update(storage.name for group in self.plan.values() for storage in group)
        self.extents: dict[str, Expr] = {}  # of the enclosing loops
        self.same_along: dict[str, tuple[str, ...]] = {}  # as in `Store`, by block
        for block, path in paths(program.body):
            if isinstance(block, Block):
                bound = [loop for loop in path if isinstance(loop, For) and loop.axis]
                same = [loop.var for loop in bound if is_same_throughout(loop, block, path)]
                self.same_along[block.name] = tuple(same)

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
                values = list(zip(names, unravelled(position, extents), strict=True))
                for name, value in reversed(values):
                    result = (Let(name, value, result),)
                return under([op("<", position, product(extents))], result)
        assert isinstance(stmt, For)
        match = self.matches.get(stmt.id)
        if match is None:
            return self.loop(stmt, scope, named)
        # Besides the intrinsic's block, its nest may hold that block's init.
        untensorized = replace(stmt, id=new_id())
        init = swap((untensorized,), block_named(stmt, match.block.name), ())
        lowered_init = rebuild(init, lambda one: self.statement(one, scope, named))
        return *lowered_init, self.call(match, scope)

    def call(self, match: Match, scope: Scope) -> Call:
        intrinsic, block = match.intrinsic, match.block
        if self.unproved[block.name]:
            raise TargetLimit(
                f"{intrinsic.name} cannot check indices, and those of block {block.name} are not"
                " proved in bounds"
            )
        places = []
        limits: tuple[Expr, ...] = ()
        for role, load in match.operands.items():
            storage = scope[load.buffer]
            place = storage.element(load.indices)
            if _knows_its_end(intrinsic.operand(role)):
                if not storage.is_whole_by_rows:
                    raise TargetLimit(
                        f"{intrinsic.name} needs {load.buffer} stored whole and row by row, to know"
                        " where it ends"
                    )
                # It may run past an extent of 1, so no index may be taken for 0.
                place, limits = replace(place, indices=load.indices), storage.buffer.shape
            places.append(place)
        ranges = {var: (0, extent - 1) for var, extent in match.tile.items()}
        target, *sources = simplify(tuple(places), ranges)
        return Call(
            target,
            value=0,
            reducer=block.reducer,
            guards=match.guards,
            same_along=self.same_along[block.name],
            intrinsic=intrinsic.name,
            roles=tuple(match.operands),
            sources=tuple(sources),
            tile=tuple(match.tile.items()),
            limits=limits,
        )

    def loop(self, loop: For, scope: Scope, outer: Mapping[Expr, Expr]) -> Body:
        """Each part of its bounds that is not affine is computed first, into a variable."""
        bounds = _renamed(loop.start, outer), _renamed(loop.stop, outer)
        parts = dict.fromkeys(part for bound in bounds for part in _not_affine(bound))
        own = {part: Var(claim(f"{loop.var}_bound", self.taken)) for part in parts}
        named = {**outer, **own}
        self.extents[loop.var] = loop.stop
        body = self.body(loop.body, loop.id, scope, named)
        for prefetch, shape in reversed(list(self.prefetches(loop, scope))):
            body = with_prefetch(body, prefetch, shape)
        start, stop = _renamed(loop.start, named), _renamed(loop.stop, named)
        result: Body = (replace(loop, start=start, stop=stop, body=body),)
        for part, var in own.items():
            result = (Let(var.name, self.all_checked(part, scope), result),)
        tests = _renamed(entry_guards(loop), outer) if own else ()
        return under(self.all_checked(tests, scope), result)

    def store(self, block: Block, scope: Scope, named: Mapping[Expr, Expr]) -> Store:
        unproved, buffer = self.unproved[block.name], block.target.buffer
        indices = self.lowered(block.target.indices, block.bindings, scope, unproved)
        when = self.lowered(block.when, block.bindings, scope, unproved)
        value = self.lowered(block.value, block.bindings, scope, unproved)
        where = self.all_checked(_renamed(block.where, named), scope)
        checks = self.checks(buffer, indices) if block.target in unproved else []
        guards, target = conjuncts(*where, *when, *checks), scope[buffer].element(indices)
        return Store(target, value, block.reducer, guards, self.same_along[block.name])

    def all_checked(self, root: T, scope: Scope) -> T:
        """Lowers what is written in the loops' variables, with a check on every load."""
        return self.lowered(root, {}, scope, list(find(root, Load)))

    def lowered(
        self, root: T, bindings: Mapping[str, Expr], scope: Scope, unproved: Collection[Load]
    ) -> T:
        """Puts in the axes' values and the storage. A load that fails its check gives 0."""

        def visit(node: Any) -> Any:
            if isinstance(node, Var):
                return bindings.get(node.name, node)
            new = rebuild(node, visit)
            if not isinstance(node, Load):
                return new
            element = scope[node.buffer].element(new.indices)
            if node not in unproved:
                return element
            in_bounds = all_of(self.checks(node.buffer, new.indices))
            return select(in_bounds, element, const(0, node.dtype))

        opened: T = visit(root)
        return simplify(opened)

    def checks(self, name: str, indices: tuple[Expr, ...]) -> list[Expr]:
        axes = zip(indices, self.program.buffers[name].shape, strict=True)
        return [Op("check", (place, extent, self.numbers[name]), truth) for place, extent in axes]

    def prefetches(self, loop: For, scope: Scope) -> Iterator[tuple[Prefetch, tuple[Expr, ...]]]:
        """Each with the shape of its storage."""
        for name, ahead in loop.prefetches:
            in_nest = sites(self.program, loop.id)
            inside = [site for site in in_nest if site.depth_of(loop.id) is not None]
            accesses = [one for site in inside for one in site.accesses(name) if one.exact]
            if not accesses or name not in scope:
                continue  # data decides what is accessed, or the storage is the iteration's own
            storage, variables = scope[name], inside[0].model.vars
            outer = variables[: (inside[0].depth_of(loop.id) or 0) + 1]
            windows = stored_windows(storage.buffer, accesses, outer)
            starts = tuple(start for start, _ in windows)
            later = substitute(starts, {loop.var: Var(loop.var) + ahead})
            box = storage.box(tuple(extent for _, extent in windows))
            yield Prefetch(storage.at(later), box), storage.stored.shape


@recursive
def _not_affine(expr: Expr) -> list[Expr]:
    """The smallest indices in an index that keep it from being affine."""
    if is_affine(expr):
        return []
    if isinstance(expr, Op) and all(dtype_of(arg) is index for arg in expr.args):
        return [part for arg in expr.args for part in _not_affine(arg)] or [expr]
    return [expr]


def _renamed(root: T, named: Mapping[Expr, Expr]) -> T:
    return rewrite(root, named.get, Op) if named else root


def _fill_holes(program: Program, storage: Storage, taken: set[str]) -> Body:
    """Stores the pad value wherever an output's layout puts no element."""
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
