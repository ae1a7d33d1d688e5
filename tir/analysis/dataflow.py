"""The dataflow proof: every read gets its value from the same instances as before."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TypeAlias

from tir.analysis.flows import Flow, flows
from tir.analysis.formula import IN, OUT, Relation, is_opaque, named
from tir.analysis.sites import Access, Model, Site, element_vars, runs_before, sites
from tir.analysis.witness import VERBS, Witness, caveat, element, instance
from tir.ir.program import Program
from tir.ir.tree import holding, substitute, touched

Sources: TypeAlias = dict[tuple[str, str], Relation]  # by reader and writer, as `party` names them
FEW_USERS = 16  # of one buffer; up to here, all its flows are cheap to find


def is_private(program: Program, buffer: str, loop_id: int) -> bool:
    """Whether a temporary carries no value into, out of or between the iterations of a loop."""
    if not program.is_temporary(buffer):
        return False
    for flow in flows(program, buffer):
        if flow.reader and flow.writer:
            depth = flow.reader.depth_of(loop_id)
            if depth != flow.writer.depth_of(loop_id):
                return False
            if depth is not None and not flow.stays_within(depth + 1):
                return False
    return True


def feeds(program: Program, buffers: Collection[str]) -> list[tuple[str, str]]:
    """The writer and the reader of each flow of values through these buffers, in the order
    written.
    """
    order = {site.name: at for at, site in enumerate(sites(program, *buffers))}
    pairs = {(flow.writer, flow.reader) for buffer in buffers for flow in flows(program, buffer)}
    names = {
        (writer.block_name, reader.block_name) for writer, reader in pairs if writer and reader
    }
    return sorted(
        (pair for pair in names if pair[0] != pair[1]),
        key=lambda pair: (order[pair[0]], order[pair[1]]),
    )


def party(site: Site | None, buffer: str) -> str:
    """The name of a block, or of the caller in its dealings with one buffer."""
    return site.name if site else f"({buffer})"


def add_source(table: Sources, key: tuple[str, str], pairs: Relation) -> None:
    table[key] = table[key].union(pairs) if key in table else pairs


def differing_sources(
    expected: Sources, actual: Sources
) -> Iterator[tuple[bool, tuple[str, str], Relation]]:
    """Whether pairs are lost or gained, their reader and writer, and the pairs.

    Losses tell the user more, and come first.
    """
    for is_lost, these, others in ((True, expected, actual), (False, actual, expected)):
        for key, pairs in these.items():
            if not (wrong := pairs.subtract(others[key]) if key in others else pairs).is_empty():
                yield is_lost, key, wrong


def _instance_sources(found: list[Flow]) -> Sources:
    """From the readers' executions to the writers' instances."""
    result: Sources = {}
    for flow in found:
        pairs = flow.pairs.apply_range(flow.writer.model.instances) if flow.writer else flow.pairs
        add_source(
            result, (party(flow.reader, flow.buffer), party(flow.writer, flow.buffer)), pairs
        )
    return result


def changed_dataflow(before: Program, after: Program, buffers: Collection[str]) -> str | None:
    """A read of one of `buffers` that would see another value, in words, or None if there is
    none.
    """
    if not buffers:
        return None
    old, new = (
        {site.name: site for site in sites(program, *buffers)} for program in (before, after)
    )
    changing = sorted({site.model.block.target.buffer for site in old.values()} & set(buffers))
    expected: Sources = {}
    for (reader, writer), pairs in _instance_sources(
        [flow for buffer in changing for flow in flows(before, buffer)]
    ).items():
        if reader not in old:
            expected[reader, writer] = pairs
        elif reader in new:  # every execution of an instance must see what the old ones did
            expected[reader, writer] = new[reader].model.instances.apply_range(
                pairs.apply_domain(old[reader].model.instances)
            )

    found = [
        flow for buffer in changing if buffer in after.buffers for flow in flows(after, buffer)
    ]
    for is_lost, (reader, writer), wrong in differing_sources(expected, _instance_sources(found)):
        names = set(old[reader].model.shapes if reader in old else [reader.strip("()")]) & set(
            changing
        )
        involved = [
            access
            for site in (*old.values(), *new.values())
            for name in names
            for access in site.accesses(name)
        ]
        return describe_source(
            wrong, new.get(reader), old.get(writer), (reader, writer), is_lost
        ) + caveat(*involved)

    for flow in found:
        if (
            flow.writer
            and flow.writer.model.block.reducer
            and not (instances := flow.writer.model.instances).is_injective()
        ):
            twins = (
                flow.pairs.reverse()
                .apply_range(flow.pairs)
                .intersect(instances.apply_range(instances.reverse()))
            )
            if not (twice := twins.intersect(runs_before(flow.writer, flow.writer))).is_empty():
                witness, model = (
                    Witness.of_pair(twice, flow.writer.model, flow.writer.model),
                    flow.writer.model,
                )
                return (
                    f"{witness.sizes()}{witness.execution(model)} would update"
                    f" {witness.element(model.accesses[-1])} twice."
                )
    changed = (
        site for name, site in new.items() if name in old and site.model is not old[name].model
    )
    return next(
        filter(None, (new_instance(old[site.name].model, site.model) for site in changed)), None
    )


def new_instance(old: Model, new: Model) -> str | None:
    """An instance that only the second of two forms of one block runs, in words."""
    if (extra := new.instances.subtract_range(old.instances.range())).is_empty():
        return None
    witness = Witness(named(extra, new.vars, new.axis_vars))
    return (
        f"{witness.sizes()}{witness.execution(new)} would run, which it did"
        f" not.{caveat(new.accesses[-1])}"
    )


def describe_source(
    wrong: Relation, reader: Site | None, writer: Site | None, names: tuple[str, str], lost: bool
) -> str:
    """One of the `wrong` pairs, from an execution of the reader to an instance of the writer."""
    mine = reader.model.vars if reader else element_vars(wrong.dim(IN))
    theirs = [f"#{at}" for at in range(wrong.dim(OUT))]
    witness = Witness(named(wrong, mine, theirs))
    values = witness.values(theirs)
    if writer:
        block = writer.model.block
        indices = substitute(block.target.indices, dict(zip(block.bindings, values, strict=True)))
        what, source = (
            element(block.target.buffer, [witness.value(one) for one in indices]),
            f"from {instance(writer.model, values)}",
        )
    else:
        what, source = element(names[1].strip("()"), values), "that it held at the start"
    who = (
        f"{witness.execution(reader.model)} reads {what}"
        if reader
        else f"the caller reads {what} at the end"
    )
    return (
        f"{witness.sizes()}{who}, and would {'no longer' if lost else 'now'} get the value"
        f" {source}."
    )


def unsteady_instance(program: Program, *keys: str) -> str | None:
    """An instance that runs more than once, and not always on the same values, in words.

    `keys` are as for `sites`.
    """
    repeated = touched(
        [
            site.model.block
            for site in sites(program, *keys)
            if not site.model.instances.is_injective()
        ]
    )
    return changed_dataflow(program, program, repeated) if repeated else None


def unwritten_read(program: Program, buffer: str) -> str | None:
    """A read of an element of a temporary that nothing can have written, in words."""
    users = [site for site in sites(program, buffer) if buffer in site.model.shapes]
    # The flows are usually known already, and clear all plain reads at once. But their cost grows
    # with the square of the users, as where each layer of a network uses one scratch buffer.
    reads_are_clear = len(users) <= FEW_USERS and all(
        flow.writer for flow in flows(program, buffer)
    )
    writers = [site for site in users if _plain_write(site, buffer)]
    for site in users:
        for access in site.accesses(buffer):
            if access.kind == "write" or (access.kind == "read" and reads_are_clear):
                continue
            unwritten = _not_written_before(site, access, writers)
            if unwritten.is_empty():
                continue
            is_sure = access.exact and not is_opaque(unwritten)
            if is_sure or unwritten.is_equal(access.elements):
                names = element_vars(len(access.indices))
                witness = Witness(named(unwritten, site.model.vars, names))
                who, what = witness.execution(site.model), element(buffer, witness.values(names))
                verb = VERBS[access.kind]
                return f"{witness.sizes()}{who} {verb} {what}, which nothing has written."
    return None


def _plain_write(site: Site, buffer: str) -> Access | None:
    store = site.model.accesses[-1]
    return store if store.buffer == buffer and store.kind == "write" else None


def _not_written_before(site: Site, access: Access, writers: list[Site]) -> Relation:
    """The pairs of an execution and an element that none of the writers reaches before it."""
    unwritten = access.elements
    # Writers in later nests cannot count, and the nearest of the others often writes it all.
    count = bisect.bisect_right(writers, site.position[0], key=lambda one: one.position[0])
    for at in reversed(range(count)):
        store = writers[at].model.accesses[-1]
        written = runs_before(writers[at], site).reverse().apply_range(store.elements)
        unwritten = unwritten.subtract(written)
        if unwritten.is_empty():
            break
    return unwritten


def may_read_unwritten(program: Program, buffer: str) -> bool:
    """Whether, for all that is known, a read of a temporary may come before the first write that
    may reach that element.
    """
    readers = (
        flow.reader for flow in flows(program, buffer) if flow.reader and flow.writer is None
    )
    return any(access.kind == "read" for site in readers for access in site.accesses(buffer))


def newly_unwritten_read(before: Program, after: Program, buffer: str) -> str | None:
    """Why a step may leave a read of a temporary with nothing to read, if it may."""
    if fault := unwritten_read(after, buffer):
        return f"after it, {fault}"
    if not may_read_unwritten(after, buffer):
        return None
    if buffer in before.buffers and may_read_unwritten(before, buffer):
        return None
    return f"data would decide whether an element of {buffer} is read before it is written."


def needs_initial_value(program: Program, buffer: str) -> tuple[bool, bool]:
    """Whether the program reads what an argument held at the start, and whether it reads that or
    can leave some of it at the end.
    """
    nests = holding(program, buffer)
    if len(nests) > FEW_USERS:  # the first few nests often settle it, at a fraction of the cost
        if _reads_initial_value(replace(program, body=nests[:FEW_USERS]), buffer):
            return True, True
    found = flows(program, buffer)
    seen_by_caller = [flow for flow in found if flow.reader is None]
    left = [flow.pairs.domain() for flow in seen_by_caller if flow.writer is None]
    updated = [
        flow.pairs.domain()
        for flow in seen_by_caller
        if flow.writer and flow.writer.model.block.reducer
    ]
    is_updated = any(not one.is_disjoint(other) for one in left for other in updated)
    is_seen = any(flow.writer is None for flow in found)
    return _reads_initial_value(program, buffer) or is_updated, is_seen


def _reads_initial_value(program: Program, buffer: str) -> bool:
    readers = [flow.reader for flow in flows(program, buffer) if flow.writer is None]
    accesses = [access for site in readers if site for access in site.accesses(buffer)]
    return any(access.kind != "write" for access in accesses)


def initial_elements(program: Program, buffer: str) -> list[Relation]:
    """Sets of the elements of an argument whose values at the start some block may read."""
    found = flows(program, buffer)
    return [flow.pairs.range() for flow in found if flow.reader and flow.writer is None]
