"""Draws a running value or an `if` with two arms, and first steps that only those accept."""

import contextlib

from random_programs import ALL_TYPES

import tir
from tir.ir.stmt import Block
from tir.ir.traversal import find


def random_scan(rng):
    source = rng.choice(ALL_TYPES)
    target = rng.choice([source, source, rng.choice(ALL_TYPES)])
    length, start = rng.choice(["N", rng.randint(1, 19)]), rng.choice([1, 1, 2])
    own, before = "S[b, i]", rng.choice(["S[b, i - 1]"] * 5 + ["S[1 - b, i - 1]", "S[b, 0]"])
    term = rng.choice(["A[i]", "A[i]", "A[i] * A[i - 1]", own, "(A[i] if i % 3 else 1)"])
    a, b = rng.sample([before, term], 2)
    values = [f"{a} + {b}", f"{a} - {b}", f"tir.maximum({a}, {b})", f"tir.minimum({a}, {b})"]
    lines = [f"{own} = {rng.choice(values)}"]
    if rng.random() < 0.4:
        test = rng.choice(["A[i] > 0", f"{before} < A[i]", f"{own} > 0", "i % 2 and A[i] > 0"])
        lines = [f"if {test}: {lines[0]}", f"else: {own} {rng.choice(['=', '+='])} {term}"]
    head = f"def f(A: {source}[{length}], S: {target}[2, {length}]):"
    return "\n   ".join(
        [f"{head}\n for b in range(2):\n  for i in range({start}, {length}):", *lines]
    )


def take_scan_steps(sch, rng, take):
    block = next(one for one in find(sch.program.body, Block) if one.target.buffer == "S")
    with contextlib.suppress(tir.ScheduleError):
        if block.when:
            take("merge_branches", block.name)
            take("vectorize", sch.get_loops(block.name)[-1])
        else:
            parts = take("blocked_scan", sch.get_loops(block.name)[-1], rng.randint(2, 5))
            take("parallel", rng.choice(parts))
