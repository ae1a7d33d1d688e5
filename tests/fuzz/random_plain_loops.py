"""Draws loops that the C compiler vectorizes by itself, which it does only if no tail is left.

Several stand in one program, as each is cheap and the compiler's faults are rare.
"""

import contextlib

from random_programs import ALL_TYPES, FLOATS

import tir
from tir.ir.stmt import Block
from tir.ir.traversal import find

NESTS = 6
WHOLE_NUMBERS = [dtype for dtype in ALL_TYPES if dtype not in FLOATS and dtype != "boolean"]


class Nest:
    """A loop over rows, and a short one over columns. Its buffers' names end in `number`."""

    def __init__(self, rng, number):
        self.rng, self.number, self.params = rng, number, {}
        self.rows, self.columns = rng.choice([4, 8, 16, 32, 64]), rng.choice([1, 1, 1, 2, 2, 3, 4])
        self.types = rng.sample(ALL_TYPES, rng.choice([1, 2, 2, 3]))

    def buffer(self, stem, shape):
        name = f"{stem}{self.number}_{len(self.params)}"
        self.params[name] = f"{self.rng.choice(self.types)}[{shape}]"
        return name

    def element(self, stem):
        rows, columns = self.rows, self.columns
        row = self.rng.choice(["i", "i", "i", f"{rows - 1} - i"])
        width, column = self.rng.choice(
            [
                *[(columns, "j")] * 4,
                (columns, f"{columns - 1} - j"),
                (2 * columns, "j"),
                (2 * columns, f"j + {columns}"),
                (2 * columns, "2 * j + 1"),
                *[(columns, "j // 2"), (1, "0")] * (stem == "A"),
            ]
        )
        return f"{self.buffer(stem, f'{rows}, {width}')}[{row}, {column}]"

    def test(self):
        a = self.element("A")
        tests = [f"{a} > 0", f"{a} == 1", f"{a} < {self.element('A')}", "i >= 3", "i % 2 == 0"]
        test = self.rng.choice(tests)
        if self.rng.random() < 0.2:
            return f"({test} {self.rng.choice(['and', 'or', 'and not'])} {self.test()})"
        return f"({test})"

    def value(self, depth):
        """Its floats are small whole numbers, so no rounding tells one order from another."""
        rng = self.rng
        if depth == 0:
            return self.element("A")
        a, whole = self.value(rng.randrange(depth)), rng.choice(WHOLE_NUMBERS)

        def b():
            return self.value(rng.randrange(depth))

        def small(number):
            return f"i8({number})" if set(self.types) & set(FLOATS) else number

        def bits():
            return f"{whole}(i32({a}))"

        def wide(number):
            narrow = rng.choice("iu") + whole[1:]
            return f"{'i64' if whole.endswith('32') else 'i32'}({narrow}(i32({number})))"

        forms = [
            lambda: f"({a} {rng.choice('+*')} {b()})",
            lambda: f"(i16({a}) - {b()})",
            lambda: f"tir.{rng.choice(['minimum', 'maximum'])}({a}, {b()})",
            lambda: f"({a} if {self.test()} else {rng.choice([b, lambda: 0])()})",
            lambda: f"({a} + i32{self.test()})",
            lambda: f"({a} * {self.test()})",
            lambda: f"abs(i32({a}) - i32({b()}))",
            lambda: f"({a} + {small('i')})",
            lambda: f"({a} + {self.buffer('T', 2)}[i32{self.test()}])",
            lambda: small(f"({bits()} {rng.choice(['//', '%'])} {rng.choice([2, 3, 7, 16])})"),
            lambda: small(
                f"({bits()} {rng.choice(['<<', '>>'])} {rng.choice([1, 3, 7, 'i % 8'])})"
            ),
            lambda: small(f"({bits()} {rng.choice('&|^')} {whole}(i32({b()})))"),
            lambda: small(f"(i64({bits()}) * {rng.choice([77, 40000, 2**33 + 1])} >> 8)"),
            lambda: small(f"(({wide(a)} + {wide(b())}{rng.choice(['', ' + 1'])}) >> 1)"),
            lambda: small(f"({wide(a)} {rng.choice('+-*')} {wide(b())})"),
            lambda: small(f"({wide(a)} * {wide(b())} >> {rng.choice([7, 8, 15, 16, 32])})"),
        ]
        return rng.choice(forms)()

    def lines(self):
        rng, value = self.rng, self.value(self.rng.randint(0, 2))
        if not set(self.types) <= set(FLOATS):
            value = f"i32({value})"  # a negative float does not fit an unsigned type
        over_rows, over_columns = f"for i in range({self.rows})", f"for j in range({self.columns})"
        if rng.random() < 0.35:
            reducer = rng.choice(["sum", "sum", "max", "min", "any", "all"])
            clause = f" if {self.test()}" if reducer == "sum" and rng.random() < 0.3 else ""
            if rng.random() < 0.5:
                total = f"tir.{reducer}(i32({value}) {over_rows} {over_columns}{clause})"
                return [f"{self.buffer('B', 1)}[0] = {total}"]
            total = f"tir.{reducer}(i32({value}) {over_rows}{clause})"
            return [f"{over_columns}:", f" {self.buffer('B', self.columns)}[j] = {total}"]
        target = rng.choice([self.element("B")] * 5 + [f"{self.buffer('B', self.columns)}[j]"])
        store = f"{target} = {value}" if rng.random() < 0.7 else f"{target} = {target} + {value}"
        guard = f"if {self.test()}: " if rng.random() < 0.25 else ""
        outer, inner = (
            (over_rows, over_columns) if rng.random() < 0.7 else (over_columns, over_rows)
        )
        return [f"{outer}:", f" {inner}:", f"  {guard}{store}"]


def random_plain_loops(rng):
    nests = [Nest(rng, number) for number in range(NESTS)]
    lines = [line for nest in nests for line in nest.lines()]
    text = "\n ".join(lines)
    params = [
        f"{name}: {declared}"
        for nest in nests
        for name, declared in nest.params.items()
        if f"{name}[" in text
    ]
    return f"def f({', '.join(params)}):\n {text}"


def take_plain_steps(sch, rng, take):
    """They leave the vectors to the compiler."""
    for name in [block.name for block in find(sch.program.body, Block) if len(block.axes) == 2]:
        outer, inner = sch.get_loops(name)[-2:]
        steps = [("unroll", inner), ("reverse", outer), ("reorder", inner, outer), None, None]
        if step := rng.choice(steps):
            with contextlib.suppress(tir.ScheduleError):
                take(*step)
