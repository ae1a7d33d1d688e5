"""The last writes before a read: by isl's search, and where that fails, by their definition.

On sets with quotients or remainders, isl's lexmax can give an earlier write for the last, or an
error. Compositions and a difference are slower, but need no such search.
"""

from typing import Any

from tir.analysis.formula import DIV, Relation, isl
from tir.analysis.limits import LEXMAX_FAULT


def has_division(elements: Relation) -> bool:
    """Whether an access has a quotient or a remainder, in its indices or in its loops."""
    return any(part.dim(DIV) for part in elements.get_basic_maps())


def sources_of(read: Any, writes: Any, updates: Any, schedule: Any, is_in_doubt: bool) -> Any:
    """Maps the last write of each element that is read, and the updates since, to the read.

    All four are isl's unions of maps. If the search `is_in_doubt`, its answer is checked.
    """
    found = _searched(read, writes, updates, schedule)
    if found is None or (is_in_doubt and not _are_last(found, read, writes, schedule)):
        return _by_definition(read, writes, updates, schedule)
    return found


def _searched(read: Any, writes: Any, updates: Any, schedule: Any) -> Any | None:
    info = isl.UnionAccessInfo.from_sink(read).set_must_source(writes).set_may_source(updates)
    try:
        return info.set_schedule_map(schedule).compute_flow().get_may_dependence()
    except isl.Error as error:
        if LEXMAX_FAULT in str(error):
            return None
        raise


def _are_last(found: Any, read: Any, writes: Any, schedule: Any) -> bool:
    """Whether no write of a read's element comes between the read and one of its sources."""
    write_times = schedule.intersect_domain(writes.domain().universe())
    in_order = write_times.lex_lt_union_map(schedule.intersect_domain(read.domain().universe()))
    earlier = writes.apply_range(read.reverse()).intersect(in_order)
    source_times = found.reverse().apply_range(schedule)
    return bool(earlier.is_disjoint(write_times.lex_gt_union_map(source_times)))


def _by_definition(read: Any, writes: Any, updates: Any, schedule: Any) -> Any:
    def follows(later: Any, earlier: Any) -> Any:
        """Relates [execution -> element] of one access to those of another with that element."""
        meeting = later.range_map().apply_range(earlier.range_map().reverse())
        first, second = (one.domain_map().apply_range(schedule) for one in (later, earlier))
        return meeting.intersect(first.lex_gt_union_map(second))

    sources = writes.union(updates)
    hidden = follows(read, writes).apply_range(follows(writes, sources))
    pairs = follows(read, sources).subtract(hidden)
    return pairs.apply_domain(read.domain_map()).apply_range(sources.domain_map()).reverse()
