"""A block in its loops, as isl sees it: its executions, their instances, and the elements they
touch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tir.analysis.facts import context
from tir.analysis.formula import (
    IN,
    OUT,
    Formula,
    Relation,
    all_hold,
    equal,
    in_range,
    is_opaque,
    isl,
    relation,
)
from tir.analysis.unravel import original_loops, unravel_id
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Load, Op, Var, negate
from tir.ir.inits import expand, init_name
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For
from tir.ir.tree import contents, places, substitute, touched


def element_vars(rank: int) -> list[str]:
    return [f"@{axis}" for axis in range(rank)]


def element_values(indices: Sequence[Expr]) -> dict[str, Expr]:
    """The substitution that puts these indices in the place of `element_vars`."""
    return dict(zip(element_vars(len(indices)), indices, strict=True))


def box(names: Sequence[str], shape: Sequence[Expr]) -> list[Expr]:
    return [
        test
        for name, extent in zip(names, shape, strict=True)
        for test in in_range(Var(name), 0, extent)
    ]


@recursive
def guarded_loads(root: Expr, guards: tuple[Expr, ...] = ()) -> list[tuple[Load, tuple[Expr, ...]]]:
    """Each load in an expression, with the conditions under which it is evaluated."""
    match root:
        case Op("select", (test, then, otherwise)):
            parts = [(test, guards), (then, (*guards, test)), (otherwise, (*guards, negate(test)))]
        case Op("and" | "or" as name, (a, b)):
            parts = [(a, guards), (b, (*guards, a if name == "and" else negate(a)))]
        case Op(_, args) | Load(_, args):
            parts = [(arg, guards) for arg in args]
        case _:
            parts = []
    found = [pair for part, known in parts for pair in guarded_loads(part, known)]
    return [*found, (root, guards)] if isinstance(root, Load) else found


@dataclass(frozen=True, eq=False)
class Access:
    model: Model
    load: Load  # as the block spells it
    kind: Literal["read", "write", "update"]
    indices: tuple[Expr, ...]  # in terms of the loops, as are the guards
    guards: tuple[Expr, ...]

    @property
    def buffer(self) -> str:
        return self.load.buffer

    @functools.cached_property
    def exact(self) -> bool:
        """Whether `formula` has just the elements touched. If not, it has more."""
        return self.model.exact and all(map(is_affine, (*self.indices, *self.guards)))

    @functools.cached_property
    def executions(self) -> Formula:
        return all_hold(self.guards, self.model.domain)

    @functools.cached_property
    def attempts(self) -> Formula:
        """Relates the loops' variables to `element_vars`, whether or not those are in bounds."""
        return all_hold(equal(element_vars(len(self.indices)), self.indices), self.executions)

    @functools.cached_property
    def formula(self) -> Formula:
        """The attempts that a check at run time lets through."""
        if self.exact and not is_opaque(self.attempts):
            return self.attempts
        return all_hold(
            box(element_vars(len(self.indices)), self.model.shapes[self.buffer]), self.attempts
        )

    @functools.cached_property
    def elements(self) -> Relation:
        return relation(self.formula, self.model.vars, element_vars(len(self.indices)))


class Range(NamedTuple):
    var: str
    start: Expr
    stop: Expr


class Model:
    """All that does not depend on where the nest stands, so that it outlives the steps that leave
    it alone.
    """

    def __init__(
        self,
        block: Block,
        ranges: tuple[Range, ...],
        known: tuple[Expr, ...],
        shapes: tuple[tuple[str, tuple[Expr, ...]], ...],
    ):
        self.block, self.ranges, self.known, self.shapes = block, ranges, known, dict(shapes)
        self.vars = [one.var for one in ranges]
        self.exact = all(
            map(is_affine, (*block.where, *(bound for _, *bounds in ranges for bound in bounds)))
        )

    def taking_as_given(self, depth: int) -> Model:
        """The model in which the outermost `depth` loops surely run through all that their bounds
        may allow.
        """
        model = Model(self.block, self.ranges, self.known, tuple(self.shapes.items()))
        model.exact = Model(self.block, self.ranges[depth:], self.known, ()).exact
        return model

    @functools.cached_property
    def conditions(self) -> tuple[Expr, ...]:
        """What the loops' variables satisfy in just the executions: the bounds, and the guards in
        `where`.
        """
        return (
            *(test for var, start, stop in self.ranges for test in in_range(Var(var), start, stop)),
            *self.block.where,
        )

    @functools.cached_property
    def domain(self) -> Formula:
        """The executions. A bound that is computed from data may be any 64-bit number."""
        domain = all_hold(self.known)
        for var, start, stop in self.ranges:
            widest = in_range(
                Var(var),
                start if is_affine(start) else 1 - 2**63,
                stop if is_affine(stop) else 2**63,
            )
            domain = all_hold(dict.fromkeys((*in_range(Var(var), start, stop), *widest)), domain)
        return all_hold(self.block.where, domain)

    @property
    def axis_vars(self) -> list[str]:
        return [f"#{axis.name}" for axis in self.block.axes]

    @functools.cached_property
    def instances(self) -> Relation:
        return relation(
            all_hold(equal(self.axis_vars, self.block.bindings.values()), self.domain),
            self.vars,
            self.axis_vars,
        )

    @functools.cached_property
    def accesses(self) -> list[Access]:
        block, bindings = self.block, self.block.bindings
        found = []
        for at, part in enumerate((*block.when, block.value, *block.target.indices)):
            for load, guards in guarded_loads(part, block.when[:at]):
                found.append(
                    Access(
                        self,
                        load,
                        "read",
                        substitute(load.indices, bindings),
                        substitute(guards, bindings),
                    )
                )
        # A bound's value holds through its loop, so it can count as read where the block runs.
        for part in (*block.where, *(bound for _, *bounds in self.ranges for bound in bounds)):
            found += [
                Access(self, load, "read", load.indices, guards)
                for load, guards in guarded_loads(part)
            ]
        kind: Literal["write", "update"] = "update" if block.reducer else "write"
        return [
            *found,
            Access(
                self,
                block.target,
                kind,
                substitute(block.target.indices, bindings),
                substitute(block.when, bindings),
            ),
        ]


_model = functools.lru_cache(maxsize=2048)(Model)


@dataclass(frozen=True, eq=False)
class Site:
    model: Model
    loops: tuple[For, ...]
    position: tuple[int, ...]  # among its siblings, at each depth

    @property
    def name(self) -> str:
        return self.model.block.name

    @property
    def block_name(self) -> str:
        """An init goes by the name of its reduction."""
        return self.name.removesuffix(init_name(""))

    def belongs_to(self, block: str) -> bool:
        return self.name in (block, init_name(block))

    def depth_of(self, loop_id: int) -> int | None:
        return next((depth for depth, loop in enumerate(self.loops) if loop.id == loop_id), None)

    def accesses(self, buffer: str) -> list[Access]:
        return (
            [access for access in self.model.accesses if access.buffer == buffer]
            if buffer in self.model.shapes
            else []
        )

    def shared_loops(self, other: Site) -> int:
        depth = 0
        while (
            depth < min(len(self.position), len(other.position)) - 1
            and self.position[depth] == other.position[depth]
        ):
            depth += 1
        return depth


def sites(program: Program, *keys: object) -> list[Site]:
    """The blocks, inits too, in the order written: all, or those of the nests that hold these
    loops, blocks or buffers.
    """
    # An outer loop of an Unravel has an id that `original_loops` made from the Unravel's.
    keys += tuple(unravel_id(key) for key in keys if isinstance(key, int) and key < 0)
    chosen = places(program, *keys) if keys else range(len(program.body))
    return [site for at in chosen for site in nest_sites(program, at)]


def nest_sites(program: Program, at: int) -> list[Site]:
    """Those of one outermost statement."""
    stmt, known, buffers = program.body[at], context(program), program.buffers

    def visit(
        body: Body, loops: tuple[For, ...], position: tuple[int, ...]
    ) -> Iterator[tuple[Model, tuple[For, ...], tuple[int, ...]]]:
        for place, one in enumerate(body):
            if isinstance(one, For):
                yield from visit(one.body, (*loops, one), (*position, place))
            elif isinstance(one, Block):
                ranges = tuple(Range(loop.var, loop.start, loop.stop) for loop in loops)
                shapes = tuple(
                    (name, buffers[name].shape) for name in sorted(touched((one, ranges)))
                )
                yield _model(one, ranges, known, shapes), loops, (*position, place)

    if at not in (placed := _placed(program)):
        key = (
            known,
            tuple(
                buffers[name].shape
                for name in contents(stmt)
                if isinstance(name, str) and name in buffers
            ),
        )
        if key not in (found := _unplaced(stmt)):
            found[key] = list(visit(original_loops(expand((stmt,))), (), ()))
        # An init may stand before its nest, so each nest gets a range of positions.
        placed[at] = [
            Site(model, loops, (at * 2**20 + first, *rest))
            for model, loops, (first, *rest) in found[key]
        ]
    return placed[at]


@per_node
def _placed(program: Program) -> dict[int, list[Site]]:
    return {}


@per_node
def _unplaced(stmt: Stmt) -> dict[object, list[tuple[Model, tuple[For, ...], tuple[int, ...]]]]:
    return {}


def site_of(program: Program, block: str) -> Site:
    return next(
        site for site in sites(program, block.removesuffix(init_name(""))) if site.name == block
    )


def runs_before(first: Site, second: Site) -> Relation:
    """The pairs of executions in which `first`'s comes first."""
    space, shared = (
        isl.Space.alloc(isl.DEFAULT_CONTEXT, 0, len(first.model.vars), len(second.model.vars)),
        first.shared_loops(second),
    )
    return (isl.Map.lex_le_first if first.position < second.position else isl.Map.lex_lt_first)(
        space, shared
    )


def same_iteration(pairs: Relation, depth: int) -> Relation:
    """The pairs of executions that agree on the outermost `depth` loops."""
    return pairs.intersect(_agreeing(pairs.dim(IN), pairs.dim(OUT), depth)) if depth else pairs


@functools.cache
def _agreeing(first: int, second: int, depth: int) -> Relation:
    pairs = isl.Map.universe(isl.Space.alloc(isl.DEFAULT_CONTEXT, 0, first, second))
    for at in range(depth):
        pairs = pairs.equate(IN, at, OUT, at)
    return pairs


@functools.lru_cache(maxsize=1024)
def conflicts(first: Access, second: Access) -> Relation:
    """The pairs of executions in which two accesses touch one element."""
    return first.elements.apply_range(second.elements.reverse())
