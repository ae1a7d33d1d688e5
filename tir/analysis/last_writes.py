"""A second opinion on the last writes that isl finds.

Where a loop ends at a quotient of a size, isl's lexmax can give the first write for the last. Here
they come from compositions and a difference, which are slower but need no such search.
"""

from typing import Any

from tir.analysis.formula import DIV, PARAM, Relation


def divides_size(elements: Relation) -> bool:
    """Whether an access has a quotient or a remainder of a symbolic size."""
    sizes = elements.dim(PARAM)
    return any(
        part.get_div(at).is_nan() or part.get_div(at).involves_dims(PARAM, 0, sizes)
        for part in (elements.wrap().get_basic_sets() if sizes else ())
        for at in range(part.dim(DIV))
    )


def rechecked(found: Any, read: Any, writes: Any, updates: Any, schedule: Any) -> Any:
    """`found` goes from sources to reads. If a later write hides one, all are found anew.

    All five are isl's unions of maps.
    """

    def follows(later: Any, earlier: Any) -> Any:
        """Relates [execution -> element] of one access to those of another with that element."""
        meeting = later.range_map().apply_range(earlier.range_map().reverse())
        first, second = (one.domain_map().apply_range(schedule) for one in (later, earlier))
        return meeting.intersect(first.lex_gt_union_map(second))

    sources = writes.union(updates)

    def by_executions(pairs: Any) -> Any:
        return pairs.apply_domain(read.domain_map()).apply_range(sources.domain_map()).reverse()

    hidden = follows(read, writes).apply_range(follows(writes, sources))
    if found.is_disjoint(by_executions(hidden)):
        return found
    return by_executions(follows(read, sources).subtract(hidden))
