"""A block in its loops, as isl sees it.

An *execution* is one run of a block: a value for each loop around it. Its *instance* is the values
that the block's axes then have. An *access* relates executions to the elements that they touch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from tir.analysis.facts import context
from tir.analysis.formula import (
    IN,
    OUT,
    Formula,
    Relation,
    all_hold,
    equal,
    is_opaque,
    isl,
    relation,
)
from tir.analysis.unravel import original_loops, unravel_id
from tir.ir.arith import in_range, is_affine
from tir.ir.expr import Expr, Load, Op, Var, negate
from tir.ir.inits import expand, init_name
from tir.ir.nodes import Stmt, per_node
from tir.ir.program import Program
from tir.ir.stack import recursive
from tir.ir.stmt import Block, Body, For
from tir.ir.traversal import find
from tir.ir.tree import buffers_in, places, substitute, touched

Kind: TypeAlias = Literal["read", "write", "update"]
NEST_SPACING = 2**20  # an init may stand before its nest, so each nest has a range of positions


def element_vars(rank: int) -> list[str]:
    """Variables for the indices of an element. No loop or axis can have such a name."""
    return [f"@{axis}" for axis in range(rank)]


def element_values(indices: Sequence[Expr]) -> dict[str, Expr]:
    """The substitution that puts these indices in the place of `element_vars`."""
    return dict(zip(element_vars(len(indices)), indices, strict=True))


def box(names: Sequence[str], shape: Sequence[Expr]) -> list[Expr]:
    """Says that the variables are the indices of an element inside a shape."""
    axes = zip(names, shape, strict=True)
    return [test for name, extent in axes for test in in_range(Var(name), 0, extent)]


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
    kind: Kind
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
        in_bounds = box(element_vars(len(self.indices)), self.model.shapes[self.buffer])
        return all_hold(in_bounds, self.attempts)

    @functools.cached_property
    def elements(self) -> Relation:
        found = relation(self.formula, self.model.vars, element_vars(len(self.indices)))
        # Until it is told that `x // n` and `x % n` add up to x, isl can take minutes over them.
        has_remainder = any(node.name == "%" for node in find(self.indices, Op))
        return found.detect_equalities() if has_remainder else found


class Range(NamedTuple):
    var: str
    start: Expr
    stop: Expr


class Model:
    """A block with the ranges of its loops, what is `known` of the sizes, and its buffers' shapes.

    None of that depends on where its nest stands, so a model outlives the steps that leave it
    alone, and so does all that isl has computed for it.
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
        self.bounds = [bound for one in ranges for bound in (one.start, one.stop)]
        # Whether `domain` has just the executions. If not, it has more.
        self.exact = all(map(is_affine, (*block.where, *self.bounds)))

    def taking_as_given(self, depth: int) -> Model:
        """The model in which the outermost `depth` loops surely run through all that their bounds
        may allow.
        """
        model = Model(self.block, self.ranges, self.known, tuple(self.shapes.items()))
        model.exact = Model(self.block, self.ranges[depth:], self.known, ()).exact
        return model

    @functools.cached_property
    def conditions(self) -> tuple[Expr, ...]:
        """The loops' bounds and the guards in `where`, which hold in just the executions."""
        tests = [test for var, low, high in self.ranges for test in in_range(Var(var), low, high)]
        return (*tests, *self.block.where)

    @functools.cached_property
    def domain(self) -> Formula:
        """The executions. A bound that is computed from data may be any 64-bit number."""
        domain = all_hold(self.known)
        for var, start, stop in self.ranges:
            sure_start = start if is_affine(start) else 1 - 2**63
            sure_stop = stop if is_affine(stop) else 2**63
            tests = (*in_range(Var(var), start, stop), *in_range(Var(var), sure_start, sure_stop))
            domain = all_hold(dict.fromkeys(tests), domain)
        return all_hold(self.block.where, domain)

    @property
    def axis_vars(self) -> list[str]:
        return [f"#{axis.name}" for axis in self.block.axes]

    @functools.cached_property
    def instances(self) -> Relation:
        """From the executions to their instances."""
        bound = all_hold(equal(self.axis_vars, self.block.bindings.values()), self.domain)
        return relation(bound, self.vars, self.axis_vars)

    @functools.cached_property
    def accesses(self) -> list[Access]:
        """The reads, and last of all the store."""
        block, bindings = self.block, self.block.bindings

        def in_loops(load: Load, kind: Kind, guards: tuple[Expr, ...]) -> Access:
            indices = substitute(load.indices, bindings)
            return Access(self, load, kind, indices, substitute(guards, bindings))

        found = []
        for at, part in enumerate((*block.when, block.value, *block.target.indices)):
            earlier_guards = block.when[:at]
            for load, guards in guarded_loads(part, earlier_guards):
                found.append(in_loops(load, "read", guards))
        # A bound's value holds through its loop, so it can count as read where the block runs.
        for part in (*block.where, *self.bounds):
            for load, guards in guarded_loads(part):
                found.append(Access(self, load, "read", load.indices, guards))
        return [*found, in_loops(block.target, "update" if block.reducer else "write", block.when)]


_model = functools.lru_cache(maxsize=2048)(Model)


@dataclass(frozen=True, eq=False)
class Site:
    """A model at its place in a program."""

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
        if buffer not in self.model.shapes:
            return []
        return [access for access in self.model.accesses if access.buffer == buffer]

    def shared_loops(self, other: Site) -> int:
        """How many loops are around both."""
        depth, most = 0, min(len(self.position), len(other.position)) - 1
        while depth < most and self.position[depth] == other.position[depth]:
            depth += 1
        return depth


def sites(program: Program, *keys: object) -> list[Site]:
    """The blocks and inits, in the order written.

    With `keys`, they are just those of the nests that hold these loops, blocks or buffers.
    """
    # An outer loop of an Unravel has an id that `original_loops` made from the Unravel's.
    keys += tuple(unravel_id(key) for key in keys if isinstance(key, int) and key < 0)
    chosen = places(program, *keys) if keys else range(len(program.body))
    return [site for at in chosen for site in nest_sites(program, at)]


def nest_sites(program: Program, at: int) -> list[Site]:
    """The sites in one outermost statement."""
    by_place = _sites_by_place(program)
    if at not in by_place:
        placed = []
        for site in _sites_within(program, program.body[at]):
            first, *rest = site.position
            placed.append(Site(site.model, site.loops, (at * NEST_SPACING + first, *rest)))
        by_place[at] = placed
    return by_place[at]


def _sites_within(program: Program, nest: Stmt) -> list[Site]:
    """Their positions count from the nest's own, so they serve for any program that holds it."""
    known, buffers = context(program), program.buffers

    def visit(body: Body, loops: tuple[For, ...], position: tuple[int, ...]) -> Iterator[Site]:
        for place, stmt in enumerate(body):
            if isinstance(stmt, For):
                yield from visit(stmt.body, (*loops, stmt), (*position, place))
            elif isinstance(stmt, Block):
                ranges = tuple(Range(loop.var, loop.start, loop.stop) for loop in loops)
                used = sorted(touched((stmt, ranges)))
                shapes = tuple((name, buffers[name].shape) for name in used)
                yield Site(_model(stmt, ranges, known, shapes), loops, (*position, place))

    setting = known, tuple(buffers[name].shape for name in buffers_in(nest) if name in buffers)
    by_setting = _sites_by_setting(nest)
    if setting not in by_setting:
        by_setting[setting] = list(visit(original_loops(expand((nest,))), (), ()))
    return by_setting[setting]


@per_node
def _sites_by_place(program: Program) -> dict[int, list[Site]]:
    return {}


@per_node
def _sites_by_setting(nest: Stmt) -> dict[object, list[Site]]:
    return {}


def site_of(program: Program, block: str) -> Site:
    """`block` may be the name of an init."""
    in_nest = sites(program, block.removesuffix(init_name("")))
    return next(site for site in in_nest if site.name == block)


def runs_before(first: Site, second: Site) -> Relation:
    """The pairs of executions in which `first`'s comes first."""
    space = isl.Space.alloc(isl.DEFAULT_CONTEXT, 0, len(first.model.vars), len(second.model.vars))
    shared = first.shared_loops(second)
    if first.position < second.position:
        return isl.Map.lex_le_first(space, shared)
    return isl.Map.lex_lt_first(space, shared)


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
