"""Which reads see what a buffer held at the start. For a temporary, that is nothing."""

import bisect
from dataclasses import replace

from tir.analysis.flows import flows
from tir.analysis.formula import Relation, is_opaque, named
from tir.analysis.sites import Access, Site, element_vars, runs_before, sites
from tir.analysis.witness import VERBS, Witness, element
from tir.ir.program import Program
from tir.ir.tree import holding

FEW_USERS = 16  # of one buffer; up to here, all its flows are cheap to find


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

    A read after a write that data may skip counts only for the second. `initial_elements` has it.
    """
    nests = holding(program, buffer)
    first = replace(program, body=nests[:FEW_USERS]) if len(nests) > FEW_USERS else program
    # With many users, these often settle it, at a fraction of the cost.
    if _reads_before_all_writes(first, buffer):
        return True, True
    if first is not program and _reads_initial_value(first, buffer):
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


def _reads_before_all_writes(program: Program, buffer: str) -> bool:
    """Whether there are many users, and one of the first few reads what nothing has stored to."""
    users = [site for site in sites(program, buffer) if buffer in site.model.shapes]
    if len(users) <= FEW_USERS:
        return False
    writers = [site for site in users if site.model.block.target.buffer == buffer]
    return any(
        access.kind == "read" and not _not_written_before(site, access, writers).is_empty()
        for site in users[:FEW_USERS]
        for access in site.accesses(buffer)
    )


def _reads_initial_value(program: Program, buffer: str) -> bool:
    readers = [flow.reader for flow in flows(program, buffer) if flow.writer is None]
    accesses = [access for site in readers if site for access in site.accesses(buffer)]
    return any(access.kind != "write" for access in accesses)


def initial_elements(program: Program, buffer: str) -> list[Relation]:
    """Sets of the elements of an argument whose values at the start some block may read.

    A write that data may skip reads the old value, as it can pass that on.
    """
    found = flows(program, buffer)
    return [flow.pairs.range() for flow in found if flow.reader and flow.writer is None]
