"""Sets of elements and instances, as boxes with guards that loops can run through."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tir.analysis.facts import Facts
from tir.analysis.flows import flows
from tir.analysis.formula import (
    HUGE,
    NEVER,
    Formula,
    Relation,
    all_hold,
    coalesced,
    conditions,
    equal,
    expression,
    holds,
    isl,
    named,
    only,
    piecewise,
    relation,
    sample,
)
from tir.analysis.limits import give_up_on_vast_factors
from tir.analysis.sites import (
    Access,
    Model,
    Site,
    box,
    conflicts,
    element_vars,
    runs_before,
    same_iteration,
    site_of,
    sites,
)
from tir.analysis.unravel import visible_vars
from tir.ir.arith import is_affine, linear, simplify
from tir.ir.expr import Expr, Var, op
from tir.ir.inits import init_name
from tir.ir.program import Program
from tir.ir.stmt import Block
from tir.ir.traversal import variables
from tir.ir.tree import Path, substitute, touched

# After `assert N < 2**31` every extent has a constant bound, but a buffer of that size is useless.
MODEST_EXTENT, MOST_FIXED_EXTENT = 1024, 2**24


@dataclass(frozen=True)
class Region:
    """Values of the variables `names`, for each iteration of the loops with variables `outer`."""

    formula: Formula
    names: Sequence[str]
    outer: Sequence[str]

    def window(self, name: str, outer: Sequence[str] | None = None) -> tuple[Expr, Expr]:
        """A start and an extent that hold one variable's values.

        They are written in the outer variables, or in those of them that `outer` lists. The extent
        is a constant if one is enough, unless that is large and the sizes give a smaller one.
        """
        given = self.outer if outer is None else outer
        values = coalesced(relation(only(self.formula, [name, *given]), [], [name]).range())
        if values.is_empty():
            return 0, 0
        give_up_on_vast_factors(values)
        least, greatest = values.dim_min(0).floor(), values.dim_max(0).floor()

        # A start that is one affine function is simpler than the exact least, which has pieces.
        candidates = (*_pieces(least), *_joined(least))
        starts = [start for start in candidates if least.lt_set(start).is_empty()] or [least]
        constant_extents = []
        for at, start in enumerate(starts):
            width = isl.Set.from_pw_aff(greatest.sub(start)).dim_max_val(0)
            if width.is_int() and width.to_python() < MOST_FIXED_EXTENT:
                constant_extents.append((width.to_python() + 1, at))
        if constant_extents:
            extent, at = min(constant_extents)
            if extent > MODEST_EXTENT:
                exact = piecewise(greatest.sub(starts[at]))
                if not variables(exact):
                    return piecewise(starts[at]), simplify(exact + 1)
            return piecewise(starts[at]), extent

        lasts = (last for last in _pieces(greatest) if greatest.gt_set(last).is_empty())
        start, last = piecewise(starts[0]), piecewise(next(lasts, greatest))
        return start, simplify(last - start + 1)

    def over_all(self, loops: Collection[str]) -> Region:
        """The union over the iterations of some of the outer loops."""
        outer = [name for name in self.outer if name not in loops]
        return Region(coalesced(only(self.formula, [*outer, *self.names])), self.names, outer)

    def is_empty(self) -> bool:
        return bool(self.formula.is_empty())

    def guards(self, facts: Facts) -> tuple[Expr, ...]:
        """What must hold of `names`, beyond the facts, for a point to lie in the region."""
        return conditions(self.formula, facts.formula)


def _pieces(function: Any) -> list[Any]:
    """Each piece of a piecewise function, continued over all values."""
    pieces = [piece.floor() for _, piece in function.coalesce().get_pieces()]
    modest = [piece for piece in pieces if abs(linear(expression(piece)).constant) < HUGE]
    return list(map(isl.PwAff.from_aff, modest))


def _joined(function: Any) -> list[Any]:
    """The one affine function that all pieces are parts of, if there is one.

    isl may make a piece of each iteration of a short loop.
    """
    if function.n_piece() < 2:
        return []
    graph = isl.Set.from_basic_set(isl.Set.from_pw_aff(function).remove_divs().affine_hull())
    return _pieces(graph.dim_min(0)) if graph.is_singleton() else []


def union(formulas: Iterable[Formula]) -> Formula:
    """Of strided parts that fill a box, isl's coalescing can make a maze. So the box is tried."""
    parts = functools.reduce(lambda all_, one: all_.union(one), formulas, NEVER)
    joined = coalesced(parts)
    if joined.n_basic_set() < 2:
        return joined
    hull = isl.Set.from_basic_set(parts.remove_divs().simple_hull())
    return hull if hull.is_subset(parts) else joined


def footprint(
    accesses: Sequence[Access],
    outer: Sequence[str],
    mapped: Expr | None = None,
    roughly: bool = False,
) -> Region:
    """The elements that accesses to one buffer touch, as `element_vars`.

    `mapped` is an index written in those variables, such as one of a layout's. With it, the region
    holds its values instead. `roughly` fills the holes that guards with `or` and `!=` leave. The
    region may then have more elements, but is far cheaper to find.
    """
    names = element_vars(len(accesses[0].indices))
    formulas = [_filled(access) if roughly else access.formula for access in accesses]
    if mapped is not None:
        names = ["%0"]
        formulas = [all_hold(equal(names, [mapped]), formula) for formula in formulas]
    return Region(union(only(formula, [*outer, *names]) for formula in formulas), names, outer)


def _filled(access: Access) -> Formula:
    """A convex formula around an access's. The hull alone may have no bounds."""
    in_bounds = box(element_vars(len(access.indices)), access.model.shapes[access.buffer])
    return all_hold(in_bounds, isl.Set.from_basic_set(access.formula.simple_hull()))


def accesses_of(program: Program, block: str, buffer: str, kinds: Collection[str]) -> list[Access]:
    """The accesses of a block and of its init."""
    own = [site for site in sites(program, block) if site.belongs_to(block)]
    return [access for site in own for access in site.accesses(buffer) if access.kind in kinds]


def _iteration(site: Site, path: Path) -> Relation | None:
    """From a site's executions to the iterations of `path`. None if it is outside those loops."""
    depth = site.depth_of(path[-1].id)
    if depth is None:
        return None
    outer = site.model.vars[: depth + 1]
    primed = [f"{var}'" for var in outer]
    return relation(all_hold(equal(primed, map(Var, outer))), site.model.vars, primed)


def all_instances(program: Program, block: str) -> Formula:
    model = site_of(program, block).model
    return named(isl.Map.from_range(model.instances.range()), [], model.axis_vars)


def instances_needed(program: Program, block: Block, path: Path) -> dict[str, Region]:
    """For a block and its init, by name: the instances that each iteration of `path` reads from."""
    outer, found = visible_vars(path), {}
    for name in (block.name, init_name(block.name)) if block.over else (block.name,):
        site, parts = site_of(program, name), []
        for flow in flows(program, block.target.buffer):
            if flow.writer is not site or not flow.reader or flow.reader.belongs_to(block.name):
                continue
            iteration = _iteration(flow.reader, path)
            if iteration is not None:
                needs = flow.pairs.apply_domain(iteration).apply_range(site.model.instances)
                parts.append(named(needs, outer, site.model.axis_vars))
        found[name] = Region(union(parts), site.model.axis_vars, outer)
    return found


def instances_named(program: Program, name: str, path: Path, needed: Region) -> Region:
    """More than the `needed` instances of a block: all whose elements an iteration of `path` names.

    A load in an arm of a selection counts even where the other arm is taken. An iteration that
    needs no instance still has none.
    """
    model, loop_id = site_of(program, name).model, path[-1].id
    target = model.block.target
    inside = [site for site in sites(program, loop_id) if site.depth_of(loop_id) is not None]
    accesses = [access for site in inside for access in site.accesses(target.buffer)]
    unguarded = [replace(access, guards=()) for access in accesses if access.kind == "read"]
    elements = footprint(unguarded, needed.outer).formula.intersect(all_instances(program, name))
    points = all_hold(_at_element(model, target.indices), elements)
    needs_any = only(needed.formula, needed.outer)
    formula = only(points, [*needed.outer, *needed.names]).intersect(needs_any)
    return replace(needed, formula=formula)


def instances_ready(program: Program, block: Block, path: Path) -> Region:
    """The instances of a block for which each iteration of `path` writes the last input.

    An instance that runs several times, as where tiles overlap, is ready once for each of them.
    """
    site, outer = site_of(program, block.name), visible_vars(path)
    instances = site.model.instances
    runs_once = instances.is_injective()
    waits = []  # from instances, or else executions, to the iterations that write their inputs
    for buffer in sorted(touched(block) - {block.target.buffer}):
        for flow in flows(program, buffer):
            if flow.reader is not site or flow.writer is None:
                continue
            iteration = _iteration(flow.writer, path)
            if iteration is not None:
                pairs = flow.pairs.apply_domain(instances) if runs_once else flow.pairs
                waits.append(pairs.apply_range(iteration))
    names = site.model.axis_vars
    if not waits:
        return Region(NEVER, names, outer)
    all_waits = coalesced(functools.reduce(lambda some, more: some.union(more), waits))
    last = all_waits if all_waits.is_single_valued() else all_waits.lexmax()
    ready = last if runs_once else last.apply_domain(instances)
    return Region(named(ready, names, outer), names, outer)


def _solved(
    points: Formula, model: Model, indices: Sequence[Expr], given: Sequence[str]
) -> dict[str, Expr] | None:
    """A block's axes, written in the variables `given` and in `element_vars`.

    The latter stand for `indices`. It is None if those variables do not fix the axes.
    """
    names = element_vars(len(indices))
    if not relation(points, [*names, *given], model.axis_vars).is_single_valued():
        return None
    values: dict[str, Expr] = {}
    for axis, var in zip(model.block.axes, model.axis_vars, strict=True):
        if Var(axis.name) in indices:  # isl would spell an axis of extent 1 as a constant
            values[axis.name] = Var(names[list(indices).index(Var(axis.name))])
        else:
            own = relation(only(points, [*names, *given, var]), [], [var]).range()
            values[axis.name] = 0 if own.is_empty() else piecewise(own.dim_min(0))
    return values


def _at_element(model: Model, indices: Sequence[Expr]) -> list[Expr]:
    """Says that `element_vars` equal some indices, which are written in a block's axes."""
    axes = dict(zip(model.block.bindings, map(Var, model.axis_vars), strict=True))
    return equal(element_vars(len(indices)), substitute(tuple(indices), axes))


def inverse(
    program: Program, block: Block, indices: Sequence[Expr]
) -> tuple[dict[str, Expr], tuple[Expr, ...]] | None:
    """The one instance at which `indices`, written in a block's axes, name an element, and the
    conditions that there is one.

    Both are written in `element_vars`.
    """
    model = site_of(program, block.name).model
    if not model.exact or not all(map(is_affine, indices)):
        return None
    points = all_hold(_at_element(model, indices), all_instances(program, block.name))
    values = _solved(points, model, indices, [])
    if values is None:
        return None
    elements = only(points, element_vars(len(indices)))
    return values, conditions(elements, Facts.of(program).formula)


def source_instance(program: Program, producer: Block, reader: Block) -> dict[str, Expr] | None:
    """The instance of `producer` whose value a read gets.

    It is written in the reader's axes and in `element_vars`.
    """
    source, sink = site_of(program, producer.name), site_of(program, reader.name)
    reader_axes, indices = list(reader.bindings), producer.target.indices
    parts = []
    for flow in flows(program, producer.target.buffer):
        if flow.reader is sink and flow.writer is source:
            pairs = flow.pairs.apply_domain(sink.model.instances)
            pairs = pairs.apply_range(source.model.instances)
            parts.append(named(pairs, reader_axes, source.model.axis_vars))
    points = all_hold(_at_element(source.model, indices), union(parts))
    return _solved(points, source.model, indices, reader_axes)


def writes_once(program: Program, block: str, depth: int = 0) -> bool:
    """Whether a block writes no element twice in one iteration of its outermost `depth` loops."""
    site = site_of(program, block)
    write = site.model.accesses[-1]
    if not write.exact:
        return False
    twins = same_iteration(conflicts(write, write), depth)
    return bool(twins.intersect(runs_before(site, site)).is_empty())


def first_runs(program: Program, block: str, depth: int) -> tuple[Expr, ...]:
    """Guards that leave out the instances of a block that an earlier iteration of its loop at
    `depth` has run.
    """
    model = site_of(program, block).model
    twins = same_iteration(model.instances.apply_range(model.instances.reverse()), depth)
    primed = [f"{var}'" for var in model.vars]
    follows = holds(op("<", Var(primed[depth]), Var(model.vars[depth])))
    repeats = only(named(twins, model.vars, primed).intersect(follows), model.vars)
    return conditions(model.domain.subtract(repeats), model.domain)


def collision(
    facts: Facts, names: Sequence[str], indices: Sequence[Expr]
) -> tuple[list[int], list[int]] | None:
    """Two values of the variables `names` that the facts allow and that give the same indices."""
    places = [f"%{at}" for at in range(len(indices))]
    mapping = relation(all_hold(equal(places, indices), facts.formula), names, places)
    pairs = mapping.apply_range(mapping.reverse())
    primed = [f"{name}'" for name in names]
    distinct = pairs.intersect(isl.Map.lex_lt(pairs.get_space().domain()))
    point = sample(named(distinct, names, primed))
    if point is None:
        return None
    return [point[Var(name)] for name in names], [point[Var(name)] for name in primed]


def image(facts: Facts, indices: Sequence[Expr]) -> Region:
    """The values that indices take, as `element_vars`."""
    names = element_vars(len(indices))
    return Region(only(all_hold(equal(names, indices), facts.formula), names), names, [])


def somewhere(facts: Facts, tests: Sequence[Expr], names: Collection[str]) -> tuple[Expr, ...]:
    """The conditions under which some values of the variables `names` make the tests hold."""
    others = variables(tests) - set(names)
    return conditions(only(all_hold(tests, facts.formula), others), facts.formula)
