"""Replays the counterexample in a refusal, by running through a program's executions one by one."""

import functools
import itertools
import re
from collections import defaultdict, namedtuple
from types import SimpleNamespace

from tir.analysis.sites import guarded_loads
from tir.analysis.unravel import original_loops
from tir.ir.arith import is_affine
from tir.ir.inits import expand
from tir.ir.stmt import Block, For
from tir.ir.traversal import find, size_names
from tir.ir.tree import substitute

# `who` is a block's name and the values of its axes, and `loops` has the loops' values by name.
# Each of `touches` is "read", "write" or "update", and an element: a buffer and its indices.
Execution = namedtuple("Execution", "who loops touches")
WHO = r"block (.+?)(?: at \(([^()]*)\))?"
ELEMENT = r"(\w+)\[([^\]]*)\]"
DEPENDENCE = re.compile(rf"{WHO} (\w+)s {ELEMENT}, which (?:{WHO}|\(([^()]*)\)|) ?(\w+)s[;.,]")
SOURCE = re.compile(
    rf"(?:{WHO}|the caller) reads {ELEMENT}(?: at the end)?, and would (no longer|now) get the"
    rf" value (?:from {WHO}|that it.*?)\.$"
)
UNSTEADY = "the runs of one instance would differ"
TWICE = re.compile(rf"{WHO} would (?:update {ELEMENT}|run) twice")
EXTRA = re.compile(rf"{WHO} would (run, which it did not|no longer run)")
# These refusals are about the program's text, and name no execution.
OF_TEXT = re.compile(
    r"block \S+( \S+)? (is new|cannot be matched|would (be gone|no longer run in loop|combine its"
    r" terms|store |compute `))"
)
MOST_EXECUTIONS = 5000
MOST_ITERATIONS = 100_000  # after a few splits, guards skip nearly all of them
WORDS = {"tir": SimpleNamespace(minimum=min, maximum=max), "boolean": bool}


def _numbers(text):
    return tuple(map(int, re.findall(r"(?:^|[= ])(-?\d+)", text or "")))


def executions(program, sizes):
    """In order, up to the limits. A guard on data holds, and an index from data is None."""
    return _first_executions(program, sizes)[0]


def all_executions(program, sizes):
    """The same, or None if the limits cut them short."""
    found, is_whole = _first_executions(program, sizes)
    return found if is_whole else None


def _first_executions(program, sizes):
    scope = {**WORDS, **sizes}
    iterations = 0

    @functools.cache
    def compiled(expr):
        return compile(str(expr), "<index>", "eval") if is_affine(expr) else None

    def value(expr, names):
        code = compiled(expr)
        return eval(code, scope, names) if code else None

    def hold(tests, names):
        return all(value(test, names) in (True, None) for test in tests)

    @functools.cache
    def uses(block):
        parts = enumerate((*block.when, block.value, *block.target.indices))
        reads = [
            ("read", load, tests)
            for at, part in parts
            for load, tests in guarded_loads(part, block.when[:at])
        ]
        return [*reads, ("update" if block.reducer else "write", block.target, block.when)]

    @functools.cache
    def in_loops(exprs, block):
        """A guard or an index can become affine where an axis is bound to a constant."""
        return substitute(exprs, block.bindings)

    def element(load, block, names):
        return load.buffer, tuple(value(one, names) for one in in_loops(load.indices, block))

    def run(body, names):
        nonlocal iterations
        for stmt in body:
            if iterations > MOST_ITERATIONS:
                return
            if isinstance(stmt, For):
                start, stop = value(stmt.start, names), value(stmt.stop, names)
                for at in range(0 if start is None else start, 3 if stop is None else stop):
                    iterations += 1
                    yield from run(stmt.body, {**names, stmt.var: at})
            elif hold(stmt.where, names):
                own = {axis.name: value(axis.value, names) for axis in stmt.axes}
                touches = [
                    (kind, element(load, stmt, names))
                    for kind, load, tests in uses(stmt)
                    if hold(in_loops(tests, stmt), names)
                ]
                yield Execution((stmt.name, tuple(own.values())), names, touches)

    found = list(itertools.islice(run(original_loops(expand(program.body)), {}), MOST_EXECUTIONS))
    return found, len(found) < MOST_EXECUTIONS and iterations <= MOST_ITERATIONS


def sources(found, who, element, mixed):
    """For each time that an instance reads an element, the instances whose values it gets.

    `who` is None for the caller's read at the end, and `element` None for all that `who` reads.
    In the buffers that are `mixed`, updates have different reducers, so each reads and then
    replaces the value.
    """
    current, seen = defaultdict(lambda: [None]), []
    for execution in found:
        touches = execution.touches
        last, target = touches[-1] if touches else (None, None)
        if last == "update" and target[0] in mixed:
            touches = [*touches[:-1], ("read", target), ("write", target)]
        for kind, place in touches:
            if kind == "write":
                current[place] = [execution.who]
            elif kind == "update":
                current[place] = [*current[place], execution.who]
            elif execution.who == who and element in (place, None):
                seen.append(current[place])
    return seen if who else [current[element]]


def replay(fault, before, after=None, loop=None, origins=()):
    """Asserts that what a refusal says is so.

    It gives False if that assumes the worst, names no execution or is too large. A block of
    `after` counts as the old one that `origins` gives it, as text may number its blocks anew.
    """
    if "assumes the worst" in fault or OF_TEXT.match(fault):
        return False
    stated = re.search(r"with (\w+=\d+, )+", fault)
    given = dict(re.findall(r"(\w+)=(\d+), ", stated[0])) if stated else {}
    sizes = {
        name: int(given.get(name, 1)) for name in size_names((before.params, before.assumptions))
    }
    old = all_executions(before, sizes)
    new = all_executions(after, sizes) if after else []
    if old is None or new is None:
        return False

    def old_name(name):
        return origins[name].block if name in origins else name

    new = [one._replace(who=(old_name(one.who[0]), one.who[1])) for one in new]
    if found := DEPENDENCE.search(fault):
        _replay_dependence(found, old, new, loop)
    elif (found := SOURCE.search(fault)) and fault.startswith(UNSTEADY):
        _replay_unsteady(found, new, old_name, _buffers_with_several_reducers(before))
    elif found := SOURCE.search(fault):
        _replay_source(found, old, new, _buffers_with_several_reducers(before))
    elif found := TWICE.search(fault):
        assert _runs(new, old_name(found[1]), found[2]) > 1, "it runs once"
    elif found := EXTRA.search(fault):
        name, axes, change = found.groups()
        is_lost = change == "no longer run"
        name = name if is_lost else old_name(name)
        ran, runs = _runs(old, name, axes) > 0, _runs(new, name, axes) > 0
        assert (ran, runs) == (is_lost, not is_lost), "it runs as before"
    else:
        raise AssertionError("the refusal gives no counterexample")
    return True


def _runs(found, name, axes):
    """How many times an instance runs."""
    return [execution.who for execution in found].count((name, _numbers(axes)))


def _replay_dependence(match, old, new, loop):
    """Two instances touch an element. They race in `loop`, or else change their order in `new`."""
    name, axes, verb, buffer, indices, other, other_axes, own_axes, other_verb = match.groups()
    element = buffer, _numbers(indices)
    later = (name, _numbers(axes)), verb
    earlier = (other or name, _numbers(other_axes or own_axes)), other_verb

    def in_order(found, first, second):
        """The loops' values at each two executions of these that come in this order."""

        def places(who, kind):
            return [
                (time, execution.loops)
                for time, execution in enumerate(found)
                if execution.who == who and (kind, element) in execution.touches
            ]

        both = itertools.product(places(*first), places(*second))
        return [(a, b) for (time, a), (then, b) in both if time < then]

    pairs = in_order(old, earlier, later)
    assert pairs, "there is no such dependence"
    if loop:
        names = list(pairs[0][0])
        outer = names[: names.index(loop.var)]

        def race(a, b):
            return a[loop.var] != b[loop.var] and all(a[var] == b[var] for var in outer)

        assert any(itertools.starmap(race, pairs)), "they do not race"
    elif new:
        assert in_order(new, later, earlier), "their order stays"


def _buffers_with_several_reducers(program):
    reducers = defaultdict(set)
    for block in find(program.body, Block):
        if block.reducer:
            reducers[block.target.buffer].add(block.reducer)
    return {buffer for buffer, own in reducers.items() if len(own) > 1}


def _replay_source(match, old, new, mixed):
    """A read, or the caller, loses or gains the value that one instance wrote."""
    name, axes, buffer, indices, change, writer, writer_axes = match.groups()
    source = (writer, _numbers(writer_axes)) if writer else None
    is_lost = change == "no longer"
    if not name:
        element = buffer, _numbers(indices)
        (was,), (now,) = sources(old, None, element, mixed), sources(new, None, element, mixed)
        assert (source in was, source in now) == (is_lost, not is_lost), "the last write stays"
        return

    def share_of_source(reads):
        """An instance reads several elements, and may run several times."""
        return sum(source in read for read in reads) / max(len(reads), 1)

    who = name, _numbers(axes)
    was, now = sources(old, who, None, mixed), sources(new, who, None, mixed)
    gain = share_of_source(now) - share_of_source(was)
    assert source is None or (gain < 0 if is_lost else gain > 0), "the source stays"
    assert sorted(map(str, was)) != sorted(map(str, now)), "all sources stay"


def _replay_unsteady(match, new, old_name, mixed):
    """Some runs of an instance get the value that another wrote, and some do not."""
    name, axes, buffer, indices, _, writer, writer_axes = match.groups()
    source = (old_name(writer), _numbers(writer_axes)) if writer else None
    reads = sources(new, (old_name(name), _numbers(axes)), (buffer, _numbers(indices)), mixed)
    assert {source in read for read in reads} == {True, False}, "its runs are alike"
