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

Execution = namedtuple("Execution", "who loops touches")
WHO = r"block (.+?)(?: at \(([^()]*)\))?"
ELEMENT = r"(\w+)\[([^\]]*)\]"
DEPENDENCE = re.compile(rf"{WHO} (\w+)s {ELEMENT}, which (?:{WHO}|\(([^()]*)\)|) ?(\w+)s[;.,]")
SOURCE = re.compile(
    rf"(?:{WHO}|the caller) reads {ELEMENT}(?: at the end)?, and would (no longer|now) get the"
    rf" value (?:from {WHO}|that it.*?)\.$"
)
TWICE = re.compile(rf"{WHO} would (?:update {ELEMENT}|run) twice")
EXTRA = re.compile(rf"{WHO} would (run, which it did not|no longer run)")
# These refusals are about the program's text, and name no execution.
OF_TEXT = re.compile(
    r"block \S+( \S+)? (is new|would (be gone|no longer run in loop|combine its terms|store"
    r" |compute `))"
)
MOST_EXECUTIONS = 5000
WORDS = {"tir": SimpleNamespace(minimum=min, maximum=max)}


def _numbers(text):
    return tuple(map(int, re.findall(r"(?:^|[= ])(-?\d+)", text or "")))


def executions(program, sizes):
    """In order. A guard on data is taken to hold, and an index from data is None."""
    compiled = {}

    def value(expr, names):
        if expr not in compiled:
            compiled[expr] = is_affine(expr) and compile(str(expr), "<index>", "eval")
        return eval(compiled[expr], {**WORDS, **sizes}, names) if compiled[expr] else None

    def hold(tests, names):
        return all(value(test, names) in (True, None) for test in tests)

    @functools.cache
    def uses(block):
        parts = enumerate((*block.when, block.value, *block.target.indices))
        found = [
            ("read", load, tests)
            for at, part in parts
            for load, tests in guarded_loads(part, block.when[:at])
        ]
        return [*found, ("update" if block.reducer else "write", block.target, block.when)]

    def run(body, names):
        for stmt in body:
            if isinstance(stmt, For):
                start, stop = value(stmt.start, names), value(stmt.stop, names)
                for at in range(0 if start is None else start, 3 if stop is None else stop):
                    yield from run(stmt.body, {**names, stmt.var: at})
            elif hold(stmt.where, names):
                own = {axis.name: value(axis.value, names) for axis in stmt.axes}
                touches = [
                    (kind, (load.buffer, tuple(value(one, own) for one in load.indices)))
                    for kind, load, tests in uses(stmt)
                    if hold(tests, own)
                ]
                yield Execution((stmt.name, tuple(own.values())), names, touches)

    return list(itertools.islice(run(original_loops(expand(program.body)), {}), MOST_EXECUTIONS))


def sources(found, who, element, mixed):
    """For each time that an instance, or at None the caller, reads an element: the instances whose
    values it gets.

    In the buffers that are `mixed`, updates have different reducers, so each reads and then
    replaces the value.
    """
    current, seen = defaultdict(lambda: [None]), []
    for one in found:
        last, target = one.touches[-1] if one.touches else (None, None)
        is_ordered = last == "update" and target[0] in mixed
        for kind, place in (
            [*one.touches[:-1], ("read", target), ("write", target)] if is_ordered else one.touches
        ):
            if kind == "read":
                seen += [list(current[place])] * (one.who == who and element in (place, None))
            else:
                current[place] = (current[place] if kind == "update" else []) + [one.who]
    return seen if who else [current[element]]


def replay(fault, before, after=None, loop=None):
    """Asserts that what a refusal says is so.

    It gives False if that assumes the worst, names no execution or is too large.
    """
    if "assumes the worst" in fault or OF_TEXT.match(fault):
        return False
    given = (
        dict(re.findall(r"(\w+)=(\d+), ", found[0]))
        if (found := re.search(r"with (\w+=\d+, )+", fault))
        else {}
    )
    sizes = {name: int(given.get(name, 1)) for name in size_names(before.params)}
    old, new = executions(before, sizes), after and executions(after, sizes)
    if MOST_EXECUTIONS in (len(old), len(new or ())):
        return False
    if found := DEPENDENCE.search(fault):
        name, axes, verb, buffer, indices, other, other_axes, own_axes, other_verb = found.groups()
        element = buffer, _numbers(indices)

        def places(among, who, kind):
            return [
                (at, one.loops)
                for at, one in enumerate(among)
                if one.who == who and (kind, element) in one.touches
            ]

        later, earlier = (
            ((name, _numbers(axes)), verb),
            ((other or name, _numbers(other_axes or own_axes)), other_verb),
        )
        pairs = [
            (a, b)
            for at, a in places(old, *earlier)
            for then, b in places(old, *later)
            if at < then
        ]
        assert pairs, "there is no such dependence"
        if loop:
            outer = list(pairs[0][0])[: list(pairs[0][0]).index(loop.var)]
            assert any(
                a[loop.var] != b[loop.var] and all(a[var] == b[var] for var in outer)
                for a, b in pairs
            ), "they do not race"
        elif new:
            assert any(
                then < at for at, _ in places(new, *earlier) for then, _ in places(new, *later)
            ), "their order stays"
    elif found := SOURCE.search(fault):
        name, axes, buffer, indices, change, writer, writer_axes = found.groups()
        who, source = (
            (name, _numbers(axes)) if name else None,
            (writer, _numbers(writer_axes)) if writer else None,
        )
        element = None if who else (buffer, _numbers(indices))
        reducers = {
            (block.target.buffer, block.reducer)
            for block in find(before.body, Block)
            if block.reducer
        }
        mixed = {
            name
            for name, reducer in reducers
            for other in reducers
            if other[0] == name and other[1] != reducer
        }
        was, now = sources(old, who, element, mixed), sources(new, who, element, mixed)
        if who:  # an instance reads several elements, and may run several times
            had, has = (any(source in one for one in each) for each in (was, now))
            is_lost = had and sum(source in one for one in now) / max(len(now), 1) < sum(
                source in one for one in was
            ) / len(was)
            is_gained = has and (
                not had
                or sum(source in one for one in now) / len(now)
                > sum(source in one for one in was) / len(was)
            )
            assert source is None or (is_lost if change == "no longer" else is_gained), (
                "the source stays"
            )
            assert sorted(map(str, was)) != sorted(map(str, now)), "all sources stay"
        else:
            assert (source in was[0], source in now[0]) == (
                change == "no longer",
                change == "now",
            ), "the last write stays"
    elif found := TWICE.search(fault):
        assert [one.who for one in new].count((found[1], _numbers(found[2]))) > 1, "it runs once"
    elif found := EXTRA.search(fault):
        runs = [
            any(one.who == (found[1], _numbers(found[2])) for one in each) for each in (old, new)
        ]
        assert runs == [
            found[3] == "no longer run",
            found[3] != "no longer run",
        ], "it runs as before"
    else:
        raise AssertionError("the refusal gives no counterexample")
    return True
