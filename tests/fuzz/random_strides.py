"""Draws a nest whose vectors run across memory, backwards or through a table, and steps that make
tiles of it.
"""

import contextlib

from random_programs import ALL_TYPES

import tir
from tir.ir.stmt import Block
from tir.ir.traversal import find

SIDES = (2, 3, 4, 8, 16)
SHORT_TYPES = ("u8", "u8", "i8", "u16", "i16")


def widened_arithmetic(rng, loads, depth):
    """On short integers in a wide type, with values on both sides of what 16 bits hold."""
    if depth == 0:
        return f"{rng.choice(['i32'] * 5 + ['u32', 'i64'])}({rng.choice(loads)})"
    a, b = (widened_arithmetic(rng, loads, rng.randrange(depth)) for _ in range(2))
    factor = rng.choice([3, 77, 128, 129, 256, 257, 4097, 40000])
    forms = [
        f"({a} {rng.choice('+-*')} {b})",
        f"({a} {rng.choice('+-*')} {factor})",
        f"({a} * {factor} >> {rng.choice([1, 8, 15, 17])})",
        f"({a} * {factor} // {rng.choice([3, 255, 40000])})",
        f"{rng.choice(['min', 'max'])}({a}, {rng.choice([b, factor])})",
        f"abs({a} - {b})",
        f"({a} if {a} * {factor} < {b} else {b})",
    ]
    return rng.choice(forms)


def random_strides(rng):
    source = rng.choice(ALL_TYPES)
    target = rng.choice([source, source, rng.choice(ALL_TYPES)])
    long, short = rng.choice(["N", rng.randint(1, 40), 32]), rng.choice(SIDES)
    step = rng.choice([2, 3, 4, 5])
    # The shape of a buffer, and its element at (i, j).
    ways = [
        (f"{short}, {long}", "i, j"),
        (f"{long}, {short}", "j, i"),
        (f"{long}, {short}", "j, i"),
        (f"{long}, {short + 1}", "j, i + 1"),
        (f"{long}, {short}", f"{long} - 1 - j, i"),
        (f"{long}, {2 * short}", f"{long} - 1 - j, i + {short}"),
        (f"{short}, {long}", f"i, {long} - 1 - j"),
        (f"{short} * {long}", f"{short} * j + i"),
        (f"{short}, {step} * {long}", f"i, {step} * j + {step - 1}"),
    ]
    (read_shape, read), (written_shape, written) = rng.choice(ways), rng.choice(ways)
    element, own = f"A[{read}]", f"B[{written}]"
    divisor = rng.choice([3, 7, 16, -5, 1009])
    four_bits = rng.choice(["& 15", ">> 4", ">> 3 & 15"])
    terms = [
        element,
        element,
        f"{element} + {own}",
        f"({element} if j % 3 != 1 else 0)",
        f"i32({element}) {rng.choice(['//', '%'])} {divisor}",
        f"{element} + (j - 5 * i) {rng.choice(['//', '%'])} {divisor}",
        f"f32({rng.choice(SHORT_TYPES)}({element}) {four_bits}) - 8",
        f"T[i32({element}) % {short}, j]",
        f"T[i, i32({element}) % {long}]",
        f"T[i32(T[i, 0]) % {short}, j]",
        f"({own} if {element} > 0 else T[i, max(j - 1, 0)])",
        f"T[i, min(j + {step}, {long} - 1)]",
    ]
    if rng.random() < 0.2:
        source, target = rng.choice(SHORT_TYPES), rng.choice(SHORT_TYPES)
        terms = [widened_arithmetic(rng, [element, own, "T[i, j]"], 3)]
    store = f"{own} {rng.choice(['=', '=', '+='])} {rng.choice(terms)}"
    if rng.random() < 0.2:
        tests = ["j >= 2", "j <= i + 9", f"{element} > 0", f"{element} < {own}"]
        store = f"if {rng.choice(tests)}: {store}"
    lines = [
        f"def f(A: {source}[{read_shape}], T: {source}[{short}, {long}],"
        f" B: {target}[{written_shape}]):",
        f" for i, j in tir.grid({short}, {long}):",
        f"  {store}",
    ]
    if rng.random() < 0.2:
        lines.append(f"  T[i, j] = {own}")
    return "\n".join(lines)


def take_stride_steps(sch, rng, take):
    def perhaps(chance, name, *args):
        with contextlib.suppress(tir.ScheduleError):
            return take(name, *args) if rng.random() < chance else None

    block = next(find(sch.program.body, Block))
    *_, rows, columns = sch.get_loops(block.name)
    if rng.random() < 0.5:
        perhaps(1, "reorder", columns, rows)
    elif parts := perhaps(0.8, "split", columns, [None, rng.choice([4, 8, 16])]):
        tiles, columns = parts
        perhaps(1, "reorder", tiles, rows)
    perhaps(0.85, "unroll", rows)
    perhaps(0.95, "vectorize", columns)
