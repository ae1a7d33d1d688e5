"""The last writes before a read: by isl's search, and where that fails, by their definition.

On sets with quotients, remainders or strides, isl's lexmax can give an earlier write for the last,
or an error. So each answer is checked. Compositions and a difference need no such search, but take
twice as long as it and the check.
"""

import functools
import itertools
from typing import Any, NamedTuple

from tir.analysis.formula import SET, isl
from tir.analysis.limits import LEXMAX_FAULT


class Statement(NamedTuple):
    position: tuple[int, ...]  # among its siblings, at each depth
    name: str
    rank: int  # how many numbers name one of its executions; the first are its loops' values


@functools.lru_cache(maxsize=1024)
def schedule_tree(statements: tuple[Statement, ...], depth: int = 0) -> Any:
    """The order of the executions of some sorted statements, inside `depth` loops that they share.

    The search must get a tree. Given a map to times, it guesses the nesting from the entries that
    are constant, and a guard such as `i == 3` then makes it miss writes.
    """
    children = []
    for _, group in itertools.groupby(statements, lambda one: one.position[depth]):
        first, *_ = inside = tuple(group)
        if len(first.position) == depth + 1:
            executions = isl.UnionSet.from_set(isl.Set.universe(_space_of(first)))
            children.append(isl.Schedule.from_domain(executions))
        else:
            loop = _loop_variable(inside, depth)
            children.append(schedule_tree(inside, depth + 1).insert_partial_schedule(loop))
    return functools.reduce(isl.Schedule.sequence, children)


def _space_of(statement: Statement) -> Any:
    space = isl.Space.set_alloc(isl.DEFAULT_CONTEXT, 0, statement.rank)
    return space.set_tuple_name(SET, statement.name)


def _loop_variable(statements: tuple[Statement, ...], depth: int) -> Any:
    """The function from each execution to the value of its loop at this depth."""
    spaces = (isl.LocalSpace.from_space(_space_of(one)) for one in statements)
    values = (isl.UnionPwAff.from_aff(isl.Aff.var_on_domain(one, SET, depth)) for one in spaces)
    return isl.MultiUnionPwAff.from_union_pw_aff(functools.reduce(isl.UnionPwAff.union_add, values))


def sources_of(read: Any, writes: Any, updates: Any, schedule: Any) -> Any:
    """Maps the last write of each element that is read, and the updates since, to the read.

    The accesses are isl's unions of maps, and the `schedule` is a tree.
    """
    found, times = _searched(read, writes, updates, schedule), schedule.get_map()
    if found is not None and _are_last(found, read, writes, times):
        return found
    return _by_definition(read, writes, updates, times)


def _searched(read: Any, writes: Any, updates: Any, schedule: Any) -> Any | None:
    info = isl.UnionAccessInfo.from_sink(read).set_must_source(writes).set_may_source(updates)
    try:
        return info.set_schedule(schedule).compute_flow().get_may_dependence()
    except isl.Error as error:
        if LEXMAX_FAULT in str(error):
            return None
        raise


def _are_last(found: Any, read: Any, writes: Any, times: Any) -> bool:
    """Whether no write of a read's element comes between the read and one of its sources."""
    write_times = times.intersect_domain(writes.domain().universe())
    in_order = write_times.lex_lt_union_map(times.intersect_domain(read.domain().universe()))
    earlier = writes.apply_range(read.reverse()).intersect(in_order)
    source_times = found.reverse().apply_range(times)
    return bool(earlier.is_disjoint(write_times.lex_gt_union_map(source_times)))


def _by_definition(read: Any, writes: Any, updates: Any, times: Any) -> Any:
    def follows(later: Any, earlier: Any) -> Any:
        """Relates [execution -> element] of one access to those of another with that element."""
        meeting = later.range_map().apply_range(earlier.range_map().reverse())
        first, second = (one.domain_map().apply_range(times) for one in (later, earlier))
        return meeting.intersect(first.lex_gt_union_map(second))

    sources = writes.union(updates)
    hidden = follows(read, writes).apply_range(follows(writes, sources))
    pairs = follows(read, sources).subtract(hidden)
    return pairs.apply_domain(read.domain_map()).apply_range(sources.domain_map()).reverse()
