"""Where each read gets its value.

That is the last plain write of its element, and all the updates of the element since then.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tir.analysis.facts import context
from tir.analysis.formula import IN, OUT, Relation, all_hold, coalesced, equal, isl, relation
from tir.analysis.last_writes import Statement, schedule_tree, sources_of
from tir.analysis.sites import (
    Access,
    Model,
    Site,
    box,
    conflicts,
    element_vars,
    runs_before,
    same_iteration,
    sites,
)
from tir.ir.arith import is_affine
from tir.ir.expr import Expr, Var
from tir.ir.program import Program

# The caller counts as two statements with an instance per element: one writes it first, one reads
# it last.
ENTRY, EXIT = "(entry)", "(exit)"
Users = tuple[tuple[Model, tuple[int, ...]], ...]  # each with its position
Use = tuple[Site, Access]
Found = tuple[str, str, Relation]  # a reader, a writer, and the pairs


class _Question(NamedTuple):
    """All that the flows through one buffer depend on."""

    buffer: str
    shape: tuple[Expr, ...]
    known: tuple[Expr, ...]  # of the sizes
    is_read_at_exit: bool
    is_mixed: bool  # whether its updates have several reducers, so that their order matters
    users: Users


class _Answer(NamedTuple):
    """A flow between statements that go by their names."""

    reader: str
    writer: str
    pairs: Relation
    spans: dict[int, bool]


@dataclass(frozen=True, eq=False)
class Flow:
    """`pairs` maps executions of `reader` to the executions of `writer` whose values they see.

    None is the caller.
    """

    buffer: str
    reader: Site | None
    writer: Site | None
    pairs: Relation
    spans: dict[int, bool]  # what `stays_within` has found, for as long as the pairs are cached

    def stays_within(self, depth: int) -> bool:
        """Whether no value leaves its iteration of the outermost `depth` loops."""
        if depth not in self.spans:
            within = same_iteration(isl.Map.universe(self.pairs.get_space()), depth)
            self.spans[depth] = bool(self.pairs.is_subset(within))
        return self.spans[depth]


def flows(
    program: Program, buffer: str, is_observed: bool = False, updates_commute: bool | None = None
) -> list[Flow]:
    """The caller reads each argument at the end, and a temporary too if it `is_observed`.

    Where updates have different reducers, each counts as a read and a plain write. With
    `updates_commute` they count as updates all the same, which tells what can influence a read but
    not in which order. If that is False, they never do.
    """
    users = {site.name: site for site in sites(program, buffer) if buffer in site.model.shapes}
    models = [site.model for site in users.values()]
    positions = _ranks([site.position for site in users.values()])
    question = _Question(
        buffer,
        program.buffers[buffer].shape,
        context(program),
        is_read_at_exit=is_observed or not program.is_temporary(buffer),
        is_mixed=mixes_reducers(program, buffer)
        if updates_commute is None
        else not updates_commute,
        users=tuple(zip(models, positions, strict=True)),
    )
    return [
        Flow(buffer, users.get(reader), users.get(writer), pairs, spans)
        for reader, writer, pairs, spans in _answers(question)
    ]


def mixes_reducers(program: Program, buffer: str) -> bool:
    blocks = (site.model.block for site in sites(program, buffer))
    return len({block.reducer for block in blocks if block.target.buffer == buffer} - {None}) > 1


def _ranks(positions: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Positions among these statements alone, so that the cache outlives changes to others."""
    siblings: dict[tuple[int, ...], dict[int, int]] = {}  # by parent: the rank of each place
    for position in sorted(positions):
        for depth, place in enumerate(position):
            ranks = siblings.setdefault(position[:depth], {})
            ranks.setdefault(place, len(ranks))
    return [
        tuple(siblings[position[:depth]][place] for depth, place in enumerate(position))
        for position in positions
    ]


@functools.lru_cache(maxsize=512)
def _answers(question: _Question) -> list[_Answer]:
    # Where data decides which iterations of a loop run, each runs whole. That settles the flows
    # that stay inside one.
    depth = 0 if question.is_read_at_exit else _depth_on_data(question.users)
    if depth:
        users = tuple((model.taking_as_given(depth), place) for model, place in question.users)
        inner = _all_flows(question._replace(users=users))
        if all(_is_inside_iteration(flow, depth) for flow in inner):
            return inner
    return _all_flows(question)


def _is_inside_iteration(flow: _Answer, depth: int) -> bool:
    return flow.writer != ENTRY and flow.pairs.is_subset(same_iteration(flow.pairs, depth))


def _depth_on_data(users: Users) -> int:
    """The depth inside the innermost loop around all these blocks whose bounds are not affine."""
    if not users:
        return 0
    placed = [Site(model, (), position) for model, position in users]
    shared = placed[0].model.ranges[: min(map(placed[0].shared_loops, placed))]
    depth = 0
    for inside, loop in enumerate(shared, 1):
        if not is_affine(loop.start) or not is_affine(loop.stop):
            depth = inside
    return depth


def _all_flows(question: _Question) -> list[_Answer]:
    rank = len(question.shape)
    names, own = element_vars(rank), [f"#{at}" for at in range(rank)]
    each_element = [*question.known, *box(names, question.shape), *equal(own, map(Var, names))]
    callers = relation(all_hold(each_element), own, names)  # the elements that the caller accesses
    placed = [Site(model, (), position) for model, position in question.users]
    uses = [(site, access) for site in placed for access in site.accesses(question.buffer)]

    found = None if question.is_mixed else _written_once(uses, callers, question)
    if found is None:
        found = _any_writes(uses, callers, question)
    joined: dict[tuple[str, str], Relation] = {}
    for reader, writer, pairs in found:
        if not pairs.is_empty():
            key = reader, writer
            joined[key] = joined[key].union(pairs) if key in joined else pairs
    return [_Answer(*key, coalesced(joined[key]), {}) for key in sorted(joined)]


def _written_once(uses: list[Use], callers: Relation, question: _Question) -> list[Found] | None:
    """The usual case, which is ten times faster, or None if it is not this case.

    Each element gets one plain write at most, and then its updates and reads. That holds of
    the whole call, or of each iteration of the loops around all the uses. In the second case, each
    read must have its write in its own iteration, which then hides all earlier ones.
    """
    writes = [use for use in uses if use[1].kind == "write"]
    updates = [use for use in uses if use[1].kind == "update"]
    reads = [use for use in uses if use[1].kind == "read"]
    depth = _depth_of_single_writes(writes, uses)
    if depth is None:
        return None

    found: list[Found] = []
    for writer, write in (*writes, *updates):
        must_follow = reads + updates if write.kind == "write" else reads
        for reader, read in must_follow:
            pairs = same_iteration(conflicts(read, write), depth)
            in_order = runs_before(writer, reader).reverse()
            if not pairs.is_subset(in_order):
                if write.kind == "write":
                    return None
                pairs = pairs.intersect(in_order)
            if read.kind != "read":
                continue
            if depth and write.kind == "write":
                if not read.elements.is_subset(pairs.apply_range(write.elements)):
                    return None
            found.append((reader.name, writer.name, pairs))
        if question.is_read_at_exit and not depth:
            found.append((EXIT, writer.name, callers.apply_range(write.elements.reverse())))
    if depth and question.is_read_at_exit:  # the caller sees the last of many iterations
        found += _any_writes([*writes, *updates], callers, question)
    if depth:
        return found

    # What no plain write reaches comes from the caller.
    readers = [(site.name, access.elements) for site, access in reads]
    if question.is_read_at_exit:
        readers.append((EXIT, callers))
    for name, elements in readers:
        for _, write in writes:
            elements = elements.subtract_range(write.elements.range())
        found.append((name, ENTRY, elements))
    return found


def _depth_of_single_writes(writes: list[Use], uses: list[Use]) -> int | None:
    """0 if no element is written twice. Else the number of loops around all the uses, if there is
    one writer, and none of their iterations writes an element twice. Else None.
    """
    stores = [access for _, access in writes]
    if not all(store.exact for store in stores):
        return None
    if not all(conflicts(*two).is_empty() for two in itertools.combinations(stores, 2)):
        return None
    if all(store.elements.is_injective() for store in stores):
        return 0
    (writer, store), *others = writes
    depth = min(writer.shared_loops(site) for site, _ in uses)
    if others or not depth:
        return None
    twins = same_iteration(conflicts(store, store), depth)
    return depth if twins.is_disjoint(runs_before(writer, writer)) else None


def _any_writes(uses: list[Use], callers: Relation, question: _Question) -> list[Found]:
    """The general case, by isl's search for the last write."""
    reads = [callers.set_tuple_name(IN, EXIT)] if question.is_read_at_exit else []
    writes, updates = [callers.set_tuple_name(IN, ENTRY)], []
    for site, access in uses:
        # Left to find the equalities itself, isl's search for the last write can miss one, or fail.
        elements = access.elements.detect_equalities().set_tuple_name(IN, site.name)
        if access.kind == "update" and not question.is_mixed:
            updates.append(elements)
            continue
        # A write that may not happen reads the old value, and writes either that or the new one.
        if access.kind != "write" or not access.exact:
            reads.append(elements)
        if access.kind != "read":
            writes.append(elements)

    must, may, rank = _union(writes), _union(updates), callers.dim(IN)
    blocks = {Statement(site.position, site.name, len(site.model.vars)) for site, _ in uses}
    before, after = Statement((-1,), ENTRY, rank), Statement((len(uses) + 2**30,), EXIT, rank)
    schedule = schedule_tree((before, *sorted(blocks), after))
    found: list[Relation] = []
    # One read at a time: given the union of a block's reads, with remainders in them, isl can lose
    # the source of one.
    for read in reads:
        sources_of(_union([read]), must, may, schedule).foreach_map(found.append)
    return [
        (one.get_tuple_name(OUT), one.get_tuple_name(IN), _bare(one).reverse()) for one in found
    ]


def _union(parts: Iterable[Relation]) -> Any:
    union = isl.UnionMap("{}")
    for part in parts:
        union = union.union(isl.UnionMap.from_map(part))
    return union


def _bare(pairs: Relation) -> Relation:
    return pairs.reset_tuple_id(IN).reset_tuple_id(OUT)
