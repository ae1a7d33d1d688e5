"""Holds isl's answer to "which writes does this read see?" against running through the executions
one by one.
"""

from collections import defaultdict

from counterexamples import MOST_EXECUTIONS, executions

from tir.analysis.flows import flows
from tir.analysis.formula import IN, SET, all_hold, is_opaque
from tir.analysis.sites import sites
from tir.ir.expr import Size, op
from tir.ir.traversal import size_names

MOST_PAIRS = 3000


def _enumerated(found, buffer, is_mixed):
    """Each reader and its loops' values, with each writer and its.

    The caller, at the start, is None and the element.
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


def _by_isl(program, buffer, sizes):
    fixed, pairs = (
        all_hold([op("==", Size(name), value) for name, value in sizes.items()]),
        defaultdict(set),
    )
    for flow in flows(program, buffer):
        if flow.reader is None and flow.writer is None:
            continue
        names, rank = (
            [site and site.name for site in (flow.reader, flow.writer)],
            flow.pairs.dim(IN),
        )
        points = []
        flow.pairs.intersect_params(fixed).wrap().project_out_all_params().foreach_point(
            points.append
        )
        for point in points:
            values = tuple(
                point.get_coordinate_val(SET, at).to_python()
                for at in range(point.get_space().dim(SET))
            )
            pairs[flow.reader is None].add(((names[0], values[:rank]), (names[1], values[rank:])))
    return pairs[False], pairs[True]


def assert_flows_agree(program, sizes):
    """Gives the number of buffers compared: those that are written, and whose accesses isl knows
    exactly.
    """
    sizes = {name: sizes[name] for name in size_names(program.params)}
    found = executions(program, sizes)
    if (
        len(found) == MOST_EXECUTIONS
        or all_hold(
            [*program.assumptions, *(op("==", Size(name), value) for name, value in sizes.items())]
        ).is_empty()
    ):
        return 0
    compared = 0
    for buffer in program.buffers:
        accesses = [access for site in sites(program, buffer) for access in site.accesses(buffer)]
        if all(one.kind == "read" for one in accesses) or not all(
            one.exact and not is_opaque(one.attempts) for one in accesses
        ):
            continue
        reducers = {one.model.block.reducer for one in accesses if one.kind == "update"}
        reads, last = _enumerated(found, buffer, len(reducers) > 1)
        if len(reads) + len(last) > MOST_PAIRS:
            continue
        expected = (
            reads,
            {pair for pair in last if pair[1][0] is not None and not program.is_temporary(buffer)},
        )
        for want, got in zip(expected, _by_isl(program, buffer, sizes), strict=True):
            assert got == want, (
                f"at {sizes}, isl's flows of {buffer} lack {want - got}, and add {got - want}"
            )
        compared += 1
    return compared
