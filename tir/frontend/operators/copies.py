"""Removes copies of whole buffers, by computing the value where it would be copied to.

The plan gives each value a buffer of its own, and copies it into the argument or the loop's
variable that it replaces. This is what then makes an update work in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tir.frontend.operators.stages import Stage, users_by_buffer
from tir.ir.expr import Load
from tir.ir.layouts import BufferType


def without_copies(stages: Sequence[Stage], types: Mapping[str, BufferType]) -> list[Stage]:
    """`types` has those of the temporaries."""
    current, users = dict(enumerate(stages)), users_by_buffer(stages)
    for at in reversed(range(len(stages))):  # so that a chain of updates shrinks from its end
        copy = current[at]
        source, target = copy.value, copy.target
        if not isinstance(source, Load) or not _is_whole_copy(copy, source):
            continue
        if source.buffer != target.buffer:
            of = types.get(source.buffer)
            is_alike = of == target.dtype[copy.shape] and types.get(target.buffer, of) == of
            if not is_alike or not _can_share(current, users, at, source.buffer):
                continue
            for user in users.pop(source.buffer):
                current[user] = _renamed(current[user], source.buffer, target.buffer)
                users[target.buffer].add(user)
        del current[at]
        users[target.buffer].remove(at)
    return list(current.values())


def _is_whole_copy(stage: Stage, source: Load) -> bool:
    is_same_element = replace(source, buffer=stage.target.buffer) == stage.target
    return stage.is_whole and not stage.reducer and is_same_element


def _can_share(
    stages: Mapping[int, Stage], users: Mapping[str, set[int]], at: int, source: str
) -> bool:
    """Whether the source of the copy at a position can live in the copy's target."""
    copy = stages[at]
    target, depth = copy.target.buffer, len(copy.around)
    if any(stages[user].around[:depth] != copy.around for user in users[source]):
        return False

    # The target's old value must be dead once the source is first written.
    first = min(users[source])
    earlier = [user for user in users[target] if user < at]
    if earlier and stages[first].around != copy.around:
        return False
    if any(user > first for user in earlier):
        return False
    if first in earlier and not _reads_only_what_it_replaces(stages[first], target):
        return False

    # After the copy, neither may change while the other is still read.
    if max(users[source]) == at:
        return True
    later = (stages[user] for user in users[source] | users[target] if user > at)
    return all(stage.target.buffer not in (source, target) for stage in later)


def _reads_only_what_it_replaces(stage: Stage, buffer: str) -> bool:
    reads = [load for load in stage.reads if load.buffer == buffer]
    is_in_step = all(load.indices == stage.target.indices for load in reads)
    return stage.is_whole and not stage.reducer and is_in_step


def _renamed(stage: Stage, old: str, new: str) -> Stage:
    return stage.with_loads(lambda load: replace(load, buffer=new) if load.buffer == old else None)
