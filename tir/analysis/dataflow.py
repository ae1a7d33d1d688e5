"""The dataflow proof: every read gets its value from the same instances as before."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TypeAlias

from tir.analysis.flows import Flow, flows, mixes_reducers
from tir.analysis.formula import IN, OUT, Relation, named
from tir.analysis.sites import Model, Site, element_vars, runs_before, sites
from tir.analysis.witness import Witness, caveat, element, instance
from tir.ir.program import Program
from tir.ir.tree import substitute, touched

Sources: TypeAlias = dict[tuple[str, str], Relation]  # by reader and writer, as `party` names them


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
    """The writer and the reader of each flow through these buffers, in the order written."""
    order = {site.name: at for at, site in enumerate(sites(program, *buffers))}
    pairs = set()
    for buffer in buffers:
        for flow in flows(program, buffer):
            if flow.writer and flow.reader and flow.writer.block_name != flow.reader.block_name:
                pairs.add((flow.writer.block_name, flow.reader.block_name))
    return sorted(pairs, key=lambda pair: (order[pair[0]], order[pair[1]]))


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
            wrong = pairs.subtract(others[key]) if key in others else pairs
            if not wrong.is_empty():
                yield is_lost, key, wrong


def _instance_sources(found: list[Flow]) -> Sources:
    """From the readers' executions to the writers' instances."""
    result: Sources = {}
    for flow in found:
        pairs = flow.pairs.apply_range(flow.writer.model.instances) if flow.writer else flow.pairs
        key = party(flow.reader, flow.buffer), party(flow.writer, flow.buffer)
        add_source(result, key, pairs)
    return result


def changed_dataflow(before: Program, after: Program, buffers: Collection[str]) -> str | None:
    """A read of one of `buffers` that would see another value, in words."""
    if not buffers:
        return None
    old = {site.name: site for site in sites(before, *buffers)}
    new = {site.name: site for site in sites(after, *buffers)}
    targets = {site.model.block.target.buffer for site in (*old.values(), *new.values())}
    changing = sorted(targets & set(buffers))
    old_flows = [
        flow for name in changing if name in before.buffers for flow in flows(before, name)
    ]
    expected: Sources = {}
    for (reader, writer), pairs in _instance_sources(old_flows).items():
        if reader not in old:  # it is the caller
            expected[reader, writer] = pairs
        elif reader in new:  # every execution of an instance must see what the old ones did
            by_instance = pairs.apply_domain(old[reader].model.instances)
            expected[reader, writer] = new[reader].model.instances.apply_range(by_instance)

    # If the updates of one buffer have been parted among two, they are still compared in order.
    shared = [name for name in changing if name in before.buffers]
    is_parted = len(shared) == 1 < len(changing) and mixes_reducers(before, shared[0])
    new_flows = [
        flow
        for name in changing
        if name in after.buffers
        for flow in flows(after, name, updates_commute=False if is_parted else None)
    ]
    for is_lost, key, wrong in differing_sources(expected, _instance_sources(new_flows)):
        reader, writer = key
        read = set(old[reader].model.shapes) if reader in old else {reader.strip("()")}
        names, users = read.intersection(changing), (*old.values(), *new.values())
        involved = [access for site in users for name in names for access in site.accesses(name)]
        source = describe_source(wrong, new.get(reader), old.get(writer), key, is_lost)
        return source + caveat(*involved)

    for flow in new_flows:
        if fault := _repeated_update(flow):
            return fault
    for name, site in new.items():
        if name in old and site.model is not old[name].model:
            if fault := new_instance(old[name].model, site.model):
                return fault
    return None


def _repeated_update(flow: Flow) -> str | None:
    """Two executions of one instance of an update that both reach one read, in words."""
    if flow.writer is None:
        return None
    model = flow.writer.model
    if not model.block.reducer or model.instances.is_injective():
        return None
    with_one_reader = flow.pairs.reverse().apply_range(flow.pairs)
    of_one_instance = model.instances.apply_range(model.instances.reverse())
    twice = with_one_reader.intersect(of_one_instance)
    twice = twice.intersect(runs_before(flow.writer, flow.writer))
    if twice.is_empty():
        return None
    witness = Witness.of_pair(twice, model, model)
    what = witness.element(model.accesses[-1])
    return f"{witness.sizes()}{witness.execution(model)} would update {what} twice."


def new_instance(old: Model, new: Model) -> str | None:
    """An instance that only the second of two versions of one block runs, in words."""
    extra = new.instances.subtract_range(old.instances.range())
    if extra.is_empty():
        return None
    witness = Witness(named(extra, new.vars, new.axis_vars))
    who = f"{witness.sizes()}{witness.execution(new)}"
    return f"{who} would run, which it did not.{caveat(new.accesses[-1])}"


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
        what = element(block.target.buffer, [witness.value(index) for index in indices])
        source = f"from {instance(writer.model, values)}"
    else:
        what, source = element(names[1].strip("()"), values), "that it held at the start"
    if reader:
        reading = f"{witness.execution(reader.model)} reads {what}"
    else:
        reading = f"the caller reads {what} at the end"
    change = "no longer" if lost else "now"
    return f"{witness.sizes()}{reading}, and would {change} get the value {source}."


def unsteady_instance(program: Program, *keys: str) -> str | None:
    """An instance that runs more than once, and not always on the same values, in words.

    `keys` are as for `sites`.
    """
    models = [site.model for site in sites(program, *keys)]
    repeated = touched([model.block for model in models if not model.instances.is_injective()])
    return changed_dataflow(program, program, repeated) if repeated else None
