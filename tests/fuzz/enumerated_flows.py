"""Holds isl's answer to "which writes does this read see?" against running each execution."""

from counterexamples import all_executions

from tir.analysis.flows import flows
from tir.analysis.formula import IN, SET, all_hold, is_opaque
from tir.analysis.limits import proof_budget
from tir.analysis.sites import sites
from tir.errors import ScheduleError
from tir.ir.expr import Size, op
from tir.ir.traversal import size_names

MOST_PAIRS = 3000


def _enumerated(found, buffer, is_mixed):
    """The pairs of a reading and a writing execution, and those in which the caller reads.

    An execution is a block's name and its loops' values. The caller's is None and the element.
    """
    current, pairs = {}, set()
    for one in found:
        who = one.who[0], tuple(one.loops.values())
        for kind, (name, element) in one.touches:
            if name != buffer:
                continue
            sources = current.get(element, [(None, element)])
            if kind == "read" or (kind == "update" and is_mixed):
                pairs.update((who, source) for source in sources)
            if kind != "read":
                current[element] = [*sources, who] if kind == "update" and not is_mixed else [who]
    last = {((None, element), source) for element, sources in current.items() for source in sources}
    return pairs, last


def _at(sizes):
    return [op("==", Size(name), value) for name, value in sizes.items()]


def _points(pairs, sizes):
    """Each pair of a relation at these sizes, as one tuple."""
    points = []
    fixed = pairs.intersect_params(all_hold(_at(sizes))).wrap().project_out_all_params()
    fixed.foreach_point(points.append)
    for point in points:
        rank = point.get_space().dim(SET)
        yield tuple(point.get_coordinate_val(SET, at).to_python() for at in range(rank))


def _by_isl(program, buffer, sizes):
    """What `_enumerated` gives, but that the caller reads only what has been written."""
    reads, last = set(), set()
    with proof_budget(ScheduleError):
        found = list(flows(program, buffer))
    for flow in found:
        if flow.reader is None and flow.writer is None:
            continue
        reader, writer = (site and site.name for site in (flow.reader, flow.writer))
        rank = flow.pairs.dim(IN)
        pairs = last if flow.reader is None else reads
        for point in _points(flow.pairs, sizes):
            pairs.add(((reader, point[:rank]), (writer, point[rank:])))
    return reads, last


def assert_flows_agree(program, sizes):
    """Gives the number of buffers compared: the written ones whose accesses isl knows exactly."""
    sizes = {name: sizes[name] for name in size_names((program.params, program.assumptions))}
    found = all_executions(program, sizes)
    if found is None or all_hold([*program.assumptions, *_at(sizes)]).is_empty():
        return 0
    compared = 0
    for buffer in program.buffers:
        accesses = [access for site in sites(program, buffer) for access in site.accesses(buffer)]
        is_written = any(access.kind != "read" for access in accesses)
        is_exact = all(access.exact and not is_opaque(access.attempts) for access in accesses)
        if not (is_written and is_exact):
            continue
        reducers = {access.model.block.reducer for access in accesses if access.kind == "update"}
        reads, last = _enumerated(found, buffer, len(reducers) > 1)
        if len(reads) + len(last) > MOST_PAIRS:
            continue
        if program.is_temporary(buffer):
            last = set()
        written = {(reader, writer) for reader, writer in last if writer[0] is not None}
        try:
            answers = _by_isl(program, buffer, sizes)
        except ScheduleError:  # a step that asks this is refused, so nothing rests on an answer
            continue
        for want, got in zip((reads, written), answers, strict=True):
            difference = f"lack {want - got}, and add {got - want}"
            assert got == want, f"at {sizes}, isl's flows of {buffer} {difference}"
        compared += 1
    return compared
