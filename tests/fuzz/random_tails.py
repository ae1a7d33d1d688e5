"""Draws one short nest on buffers with nothing to spare, and steps that leave it with masked
vectors and moved inits.

Every pair of types meets every extent from 1 to 19, so a lane too many falls on a guard page.
"""

import contextlib

from random_programs import ALL_TYPES, FLOATS, REDUCERS, edge_of, hashed, random_extent

import tir
from tir.ir.stmt import Block
from tir.ir.traversal import find

UNARY_FUNCTIONS = """
    exp exp2 expm1 log log2 log10 log1p sigmoid erf sqrt rsqrt
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
""".split()


def random_call(rng, dtype, columns):
    """A function of elements of A. Its last bits may differ, so nothing may amplify them."""
    x, y = rng.sample(["A[i, j]", "A[i, j]", f"A[i, {columns} - 1 - j]"], 2)
    calls = [f"tir.{name}({x})" for name in rng.sample(UNARY_FUNCTIONS, 4)]
    calls += [f"tir.atan2({x}, {y})", f"tir.copysign({x}, {y})"]
    if dtype not in FLOATS:
        calls.append(f"tir.popcount({x})")
    width = dtype.lstrip("biuf")
    same_width = [other for other in ALL_TYPES if other.lstrip("biuf") == width]
    if dtype != "boolean":
        calls.append(f"tir.bitcast({x}, {rng.choice(same_width)})")
    return rng.choice(calls)


def random_tail(rng):
    source = rng.choice(ALL_TYPES)
    target = rng.choice([source, rng.choice(ALL_TYPES)])
    rows, columns = (rng.choice([name, *[random_extent(rng)] * 3]) for name in "MN")

    def test(row, column):
        offset = rng.randint(-3, 19)
        tests = [
            f"{column} < {offset}",
            f"{column} >= {offset}",
            f"{column} <= {row}",
            f"{column} + {row} < {offset}",
        ]
        return rng.choice(
            [
                *tests,
                f"{column} % 3 != 1",
                f"{row} % 2 == 0",
                f"{row} >= 1",
                f"A[{row}, {column}] > 0",
            ]
        )

    def term(row, column):
        own = f"A[{row}, {column}]"
        loads = [own, own, own, f"A[{row}, {columns} - 1 - {column}]", f"A[{row}, {column} // 2]"]
        loads.append(f"(A[{row}, {column} - 1] if {column} >= 1 else 0)")
        loads.append(f"(A[{row}, {column} + 2] if {column} + 2 < {columns} else 1)")
        loads.append(f"({own} if {test(row, column)} else {rng.choice([0, 1, -1, own + ' * 2'])})")
        if columns != "N":
            loads.append(f"A[{row}, {hashed(rng, column, columns)}]")
        load = rng.choice(loads)
        return rng.choice(
            [
                load,
                load,
                f"{load} + 1",
                f"{load} * {own}",
                f"{load} + {column}",
                f"{target}({load})",
            ]
        )

    def reduction(var, extent, other, row, column):
        """Its range may be empty, and its guard may let nothing through: the init must still
        run.
        """
        ranges = [
            extent,
            extent,
            extent,
            f"{rng.randint(1, 3)}, {extent}",
            f"{other}, {extent}",
            f"tir.minimum({other}, {extent})",
        ]
        clause = f" if {test(row, column)}" if rng.random() < 0.3 else ""
        return (
            f"tir.{rng.choice(REDUCERS)}({term(row, column)} for {var} in"
            f" range({rng.choice(ranges)}){clause})"
        )

    match rng.choice(["elements", "literal", "function", "rows", "columns"]):
        case "elements":
            shape, head, guard = (
                f"{rows}, {columns}",
                f"i, j in tir.grid({rows}, {columns})",
                test("i", "j"),
            )
            store = f"B[i, j] {rng.choice(['=', '=', '+='])} {term('i', 'j')}"
        case "function":
            target = rng.choice(FLOATS)
            shape, head = f"{rows}, {columns}", f"i, j in tir.grid({rows}, {columns})"
            guard = test("i", "j")
            store = f"B[i, j] = {random_call(rng, source, columns)}"
        case "literal":
            shape, head, guard = (
                f"{rows}, {columns}",
                f"i, j in tir.grid({rows}, {columns})",
                test("i", "j"),
            )
            forms = [
                "{} + {}",
                "{} - {}",
                "{} * {}",
                "{} // {}",
                "{} % {}",
                "{} < {}",
                "{} == {}",
                "tir.maximum({}, {})",
            ]
            store = "B[i, j] = " + rng.choice(forms).format(
                rng.choice(["A[i, j]"] * 3 + ["(j - i)"]), edge_of(rng, source)
            )
        case "rows":
            shape, head, guard = (
                rows,
                f"i in range({rows})",
                rng.choice(["i % 2 == 0", "i >= 2", "B[i] > 0"]),
            )
            store = (
                f"B[i] {rng.choice(['=', '=', '=', '+='])} {reduction('k', columns, 'i', 'i', 'k')}"
            )
        case "columns":
            shape, head, guard = (
                columns,
                f"j in range({columns})",
                rng.choice(["j % 3 != 1", "j < 5", "B[j] > 0"]),
            )
            store = (
                f"B[j] {rng.choice(['=', '=', '=', '+='])} {reduction('k', rows, 'j', 'k', 'j')}"
            )
    guarded = f"if {guard}: {store}" if rng.random() < 0.3 else store
    return (
        f"def f(A: {source}[{rows}, {columns}], B: {target}[{shape}]):\n for {head}:\n  {guarded}"
    )


def take_tail_steps(sch, rng, take):
    def perhaps(chance, name, *args):
        with contextlib.suppress(tir.ScheduleError):
            return take(name, *args) if rng.random() < chance else None

    block = max(find(sch.program.body, Block), key=lambda block: len(block.axes))
    perhaps(0.2, "pad_einsum", block.name, [rng.choice([1, 4, 8]) for _ in block.axes])
    for _ in range(rng.choice([0, 1, 1, 2])):
        perhaps(
            1,
            "split",
            rng.choice(sch.get_loops(block.name)),
            [None, rng.choice([2, 3, 4, 8, 16, 32])],
        )
    loops = sch.get_loops(block.name)
    perhaps(0.6, "reorder", *rng.sample(loops, len(loops)))
    perhaps(0.2, "decompose_reduction", block.name, rng.choice(loops))
    perhaps(0.9, "vectorize", sch.get_loops(block.name)[-1])
