"""The last writes before a read: by isl's search, and where that fails, by their definition.

Where a loop ends at a quotient of a size, isl's lexmax can give the first write for the last, and
for a few sets with remainders it gives an error. Compositions and a difference are slower, but need
no such search.
"""

from typing import Any

from tir.analysis.formula import DIV, PARAM, Relation, isl
from tir.analysis.limits import LEXMAX_FAULT


def divides_size(elements: Relation) -> bool:
    """Whether an access has a quotient or a remainder of a symbolic size."""
    sizes = elements.dim(PARAM)
    return any(
        part.get_div(at).is_nan() or part.get_div(at).involves_dims(PARAM, 0, sizes)
        for part in (elements.wrap().get_basic_sets() if sizes else ())
        for at in range(part.dim(DIV))
    )


def sources_of(read: Any, writes: Any, updates: Any, schedule: Any, is_in_doubt: bool) -> Any:
    """Maps the last write of each element that is read, and the updates since, to the read.

    All four are isl's unions of maps. If the search `is_in_doubt`, its answer counts only if no
    later write hides a source.
    """
    found = _searched(read, writes, updates, schedule)
    if found is not None and not is_in_doubt:
        return found

    def follows(later: Any, earlier: Any) -> Any:
        """Relates [execution -> element] of one access to those of another with that element."""
        meeting = later.range_map().apply_range(earlier.range_map().reverse())
        first, second = (one.domain_map().apply_range(schedule) for one in (later, earlier))
        return meeting.intersect(first.lex_gt_union_map(second))

    sources = writes.union(updates)

    def by_executions(pairs: Any) -> Any:
        return pairs.apply_domain(read.domain_map()).apply_range(sources.domain_map()).reverse()

    hidden = follows(read, writes).apply_range(follows(writes, sources))
    if found is not None and found.is_disjoint(by_executions(hidden)):
        return found
    return by_executions(follows(read, sources).subtract(hidden))


def _searched(read: Any, writes: Any, updates: Any, schedule: Any) -> Any | None:
    info = isl.UnionAccessInfo.from_sink(read).set_must_source(writes).set_may_source(updates)
    try:
        return info.set_schedule_map(schedule).compute_flow().get_may_dependence()
    except isl.Error as error:
        if LEXMAX_FAULT in str(error):
            return None
        raise
