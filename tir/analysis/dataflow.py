"""The dataflow proof: every read gets its value from the same instances as before.

A value comes from the last plain write of its element and from all the updates since, in whatever order they ran.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from tir.analysis.facts import context
from tir.analysis.formula import IN, OUT, Relation, all_hold, equal, is_opaque, isl, named, relation
from tir.analysis.sites import Model, Site, box, conflicts, element_vars, runs_before, same_iteration, sites
from tir.analysis.witness import VERBS, WORST, Witness, caveat, element, instance
from tir.expr import Expr, Var
from tir.stmt import Program
from tir.tree import substitute

# The caller counts as two statements with an instance per element: one writes it first, one reads it last.
ENTRY, EXIT = "(entry)", "(exit)"


@dataclass(frozen=True, eq=False)
class Flow:
    """`pairs` maps executions of `reader` to the executions of `writer` whose values they see. None is the caller."""

    buffer: str
    reader: Site | None
    writer: Site | None
    pairs: Relation


def flows(program: Program, buffer: str) -> list[Flow]:
    users = {site.name: site for site in sites(program) if buffer in site.model.shapes}
    placed = tuple((site.model, position) for site, position in zip(users.values(), _ranks([s.position for s in users.values()]), strict=True))
    found = _flows(buffer, program.buffers[buffer].shape, context(program), not program.is_temporary(buffer), placed)
    return [Flow(buffer, users.get(reader), users.get(writer), pairs) for reader, writer, pairs in found]


def _ranks(positions: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Positions among these statements alone, so that the cache outlives changes to others."""
    return [
        tuple(len({other[at] for other in positions if other[:at] == one[:at] and other[at] < one[at]}) for at in range(len(one)))
        for one in positions
    ]


@functools.lru_cache(maxsize=512)
def _flows(
    buffer: str, shape: tuple[Expr, ...], known: tuple[Expr, ...], is_argument: bool, users: tuple[tuple[Model, tuple[int, ...]], ...]
) -> list[tuple[str, str, Relation]]:
    reads, writes, updates, times = [], [], [], []
    length = 2 * max((len(position) for _, position in users), default=1)
    one_reducer = len({model.block.reducer for model, _ in users if model.block.target.buffer == buffer} - {None}) <= 1
    for model, position in users:
        steps: list[Expr] = [step for pair in zip(position, (*map(Var, model.vars), 0), strict=True) for step in pair]
        times.append(_time(model.block.name, model.vars, steps, length))
        for access in model.accesses:
            if access.buffer == buffer:
                elements = access.elements.set_tuple_name(IN, model.block.name)
                if access.kind == "update" and one_reducer:
                    updates.append(elements)
                    continue
                # A write that may not happen is a read of the old value and a write of that or of the new one.
                reads += [elements] if access.kind != "write" or not access.exact else []
                writes += [elements] if access.kind != "read" else []
    names, own = element_vars(len(shape)), [f"#{at}" for at in range(len(shape))]
    whole = relation(all_hold([*known, *box(names, shape), *equal(own, map(Var, names))]), own, names)
    writes.append(whole.set_tuple_name(IN, ENTRY))
    reads += [whole.set_tuple_name(IN, EXIT)] if is_argument else []
    times += [_time(ENTRY, own, [-1], length), _time(EXIT, own, [len(users)], length)]
    info = isl.UnionAccessInfo.from_sink(_union(reads)).set_must_source(_union(writes)).set_may_source(_union(updates))
    found: list[Relation] = []
    info.set_schedule_map(_union(times)).compute_flow().get_may_dependence().foreach_map(found.append)
    result = [(one.get_tuple_name(OUT), one.get_tuple_name(IN), _bare(one).reverse().coalesce()) for one in found if not one.is_empty()]
    return sorted(result, key=lambda flow: flow[:2])


def _time(name: str, names: list[str], steps: list[Expr], length: int) -> Relation:
    text = {Var(var): f"x{at}" for at, var in enumerate(names)}
    padded = [text.get(step, str(step)) for step in (*steps, *[0] * length)[:length]]  # type: ignore[arg-type]
    return isl.Map(f"{{ [{', '.join(text.values())}] -> [{', '.join(padded)}] }}").set_tuple_name(IN, name)


def _union(parts: Iterable[Relation]) -> Any:
    return functools.reduce(lambda union, part: union.union(isl.UnionMap.from_map(part)), parts, isl.UnionMap("{}"))


def _bare(pairs: Relation) -> Relation:
    return pairs.reset_tuple_id(IN).reset_tuple_id(OUT)


def is_private(program: Program, buffer: str, loop_id: int) -> bool:
    """Whether a temporary carries no value into, out of or between the iterations of a loop."""
    if not program.is_temporary(buffer):
        return False
    for flow in flows(program, buffer):
        if flow.reader and flow.writer:
            depth = flow.reader.depth_of(loop_id)
            if depth != flow.writer.depth_of(loop_id):
                return False
            if depth is not None and not flow.pairs.is_subset(same_iteration(flow.pairs, depth + 1)):
                return False
    return True


def _name(site: Site | None, buffer: str) -> str:
    """A block, or the caller in its dealings with one buffer."""
    return site.name if site else f"({buffer})"


def _sources(found: list[Flow], by_instance: bool) -> dict[tuple[str, str], Relation]:
    """For each reader and writer, a map from the reader's executions or instances to the writer's instances."""
    result: dict[tuple[str, str], Relation] = {}
    for flow in found:
        pairs = flow.pairs.apply_range(flow.writer.model.instances) if flow.writer else flow.pairs
        pairs = pairs.apply_domain(flow.reader.model.instances) if by_instance and flow.reader else pairs
        _add(result, (_name(flow.reader, flow.buffer), _name(flow.writer, flow.buffer)), pairs)
    return result


def _add(table: dict[tuple[str, str], Relation], key: tuple[str, str], pairs: Relation) -> None:
    table[key] = table[key].union(pairs) if key in table else pairs


def changed_dataflow(before: Program, after: Program, buffers: Collection[str], dissolved: Collection[str] = ()) -> str | None:
    """A read of one of `buffers` that would see another value, in words, or None if there is none.

    A `dissolved` block only passed values on and is gone: its readers should now see its sources.
    """
    old, new = ({site.name: site for site in sites(program)} for program in (before, after))
    changing = sorted({site.model.block.target.buffer for site in old.values()} & set(buffers))
    expected = _sources([flow for buffer in changing for flow in flows(before, buffer)], by_instance=True)
    for gone in dissolved:
        inputs = {writer: expected.pop((reader, writer)) for reader, writer in list(expected) if reader == gone}
        for reader in [reader for reader, writer in expected if writer == gone]:
            seen = expected.pop((reader, gone))
            for writer, pairs in inputs.items():
                _add(expected, (reader, writer), seen.apply_range(pairs))

    found = [flow for buffer in changing if buffer in after.buffers for flow in flows(after, buffer)]
    actual = _sources(found, by_instance=False)
    # A lost source tells the user more than one that took its place.
    for lost, (reader, writer) in [*((True, key) for key in expected), *((False, key) for key in actual)]:
        want, got = expected.get((reader, writer)), actual.get((reader, writer))
        if want is not None and reader in new:
            want = new[reader].model.instances.apply_range(want)
        these, others = (want, got) if lost else (got, want)
        assert these is not None
        if not (wrong := these if others is None else these.subtract(others)).is_empty():
            return _describe(wrong, new.get(reader), old.get(writer), (reader, writer), lost)

    for flow in found:
        if flow.writer and flow.writer.model.block.reducer and not (instances := flow.writer.model.instances).is_injective():
            twins = flow.pairs.reverse().apply_range(flow.pairs).intersect(instances.apply_range(instances.reverse()))
            if not (twice := twins.intersect(runs_before(flow.writer, flow.writer))).is_empty():
                witness, model = Witness.of_pair(twice, flow.writer.model, flow.writer.model), flow.writer.model
                return f"{witness.sizes()}{witness.execution(model)} would update {witness.element(model.accesses[-1])} twice."
    for name, site in new.items():
        if name in old and site.model is not old[name].model:
            model = site.model
            if not (extra := model.instances.subtract_range(old[name].model.instances.range())).is_empty():
                witness = Witness(named(extra, model.vars, model.axis_vars))
                return f"{witness.sizes()}{witness.execution(model)} would run, which it did not."
    return None


def _describe(wrong: Relation, reader: Site | None, writer: Site | None, names: tuple[str, str], lost: bool) -> str:
    mine = reader.model.vars if reader else element_vars(wrong.dim(IN))
    theirs = [f"#{at}" for at in range(wrong.dim(OUT))]
    witness = Witness(named(wrong, mine, theirs))
    values = witness.values(theirs)
    if writer:
        block = writer.model.block
        indices = substitute(block.target.indices, dict(zip(block.bindings, values, strict=True)))
        what, source = element(block.target.buffer, [witness.value(one) for one in indices]), f"from {instance(writer.model, values)}"
    else:
        what, source = element(names[1].strip("()"), values), "that it held at the start"
    who = f"{witness.execution(reader.model)} reads {what}" if reader else f"the caller reads {what} at the end"
    exact = all(access.exact for site in (reader, writer) if site for access in site.model.accesses)
    return f"{witness.sizes()}{who}, and would {'no longer' if lost else 'now'} get the value {source}." + ("" if exact else WORST)


def stale_input(program: Program, producer: str) -> str | None:
    """A write to an input of `producer` that falls between one of its executions and a read of that result."""
    source = next(site for site in sites(program) if site.name == producer)
    for flow in flows(program, source.model.block.target.buffer):
        if flow.writer is not source or flow.reader is None:
            continue
        for other in sites(program):
            write = other.model.accesses[-1]
            for read in source.accesses(write.buffer):
                later = conflicts(read, write).intersect(runs_before(source, other))
                between = later.intersect(flow.pairs.reverse().apply_range(runs_before(other, flow.reader).reverse()))
                if read.kind == "read" and not between.is_empty():
                    words = Witness.of_pair(between, source.model, other.model).dependence(read, write)
                    return f"{words}, before block {flow.reader.name} would read it.{caveat(read, write)}"
    return None


def unwritten_read(program: Program, buffer: str) -> str | None:
    """A read of an element of a temporary that nothing can have written, in words."""
    users = [site for site in sites(program) if buffer in site.model.shapes]
    for site in users:
        for access in site.accesses(buffer):
            if access.kind == "write":
                continue
            unwritten, some = access.elements, False
            for other in users:
                if (write := other.model.accesses[-1]).buffer == buffer and write.kind == "write":
                    earlier = runs_before(other, site).reverse().apply_range(write.elements)
                    unwritten, some = unwritten.subtract(earlier), some or not earlier.intersect(access.elements).is_empty()
            if not unwritten.is_empty() and (access.exact and not is_opaque(unwritten) or not some):
                names = element_vars(len(access.indices))
                witness = Witness(named(unwritten, site.model.vars, names))
                what = element(buffer, witness.values(names))
                return f"{witness.sizes()}{witness.execution(site.model)} {VERBS[access.kind]} {what}, which nothing has written."
    return None


def needs_initial_value(program: Program, buffer: str) -> tuple[bool, bool]:
    """Whether the program reads what an argument held at the start, and whether any of that can be left at the end."""
    readers = [flow.reader for flow in flows(program, buffer) if flow.writer is None]
    is_read = any(access.kind != "write" for site in readers if site for access in site.accesses(buffer))
    is_updated = any(
        flow.reader is None and flow.writer and flow.writer.model.block.reducer and not flow.pairs.domain().is_disjoint(left.pairs.domain())
        for left in flows(program, buffer) if left.reader is None and left.writer is None
        for flow in flows(program, buffer)
    )
    return is_read or is_updated, bool(readers)
