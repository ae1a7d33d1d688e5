"""Draws the text of a program.

Every buffer is 2 longer than its extent, so that shifted indices stay in bounds.
"""

from dataclasses import dataclass

FLOATS, INTEGERS = (
    ["f32", "f32", "f64", "f16", "bf16"],
    ["i32", "i32", "i64", "i8", "i16", "u8", "u16", "u32", "u64"],
)
REDUCERS = ["sum", "sum", "sum", "max", "min", "prod", "any", "all", "argmax", "argmin"]
ALL_TYPES = sorted({*FLOATS, *INTEGERS, "boolean"})
HUGE = [
    2**31 - 1,
    2**31,
    2**32 + 1,
    2654435761,
    2**53 + 1,
    2**62 + 3,
    6364136223846793005,
    2**63 - 1,
]


def random_extent(rng):
    return str(rng.randint(1, 19))


def edge_of(rng, dtype):
    """A literal that is negative, or at or past the edge of a type."""
    if dtype in FLOATS:
        edges = [-1, -0.5, -0.0, 65504.0, 70000, 2**24 + 1, -3e38, 1e39, 1e300, -(2**62)]
        return f"({rng.choice(edges)})"
    bits = 8 if dtype == "boolean" else int(dtype[1:])
    greatest = 2 ** (bits - dtype.startswith("i")) - 1
    edges = [-1, -3, greatest, greatest, greatest - 1, greatest // 2 + 1, -greatest - 1]
    return f"({rng.choice([*edges, rng.choice(HUGE)])})"


def hashed(rng, var, extent):
    """An index below a constant extent, by way of numbers that are negative or overflow 32 or 64
    bits.
    """
    huge = rng.choice(HUGE) * rng.choice([1, 1, -1])
    forms = [
        f"{var} * {huge}",
        f"({var} + {huge})",
        f"({var} * {huge} + 1) // {abs(huge)}",
        f"({var} - 7) // 3",
        f"{var} // -2",
    ]
    return f"{rng.choice(forms)} % {extent}"


@dataclass(frozen=True)
class Loop:
    var: str
    extent: str
    is_whole: bool = False  # it runs through the 2 extra elements as well

    @property
    def stop(self):
        return f"{self.extent} + 2" if self.is_whole else self.extent


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.extents = [
            rng.choice([name, name, str(rng.choice([2, 4, 6, 8, 14])), random_extent(rng)])
            for name in "MN"
        ]
        self.extents.append(str(rng.randint(1, 6)))
        self.is_regular = (
            rng.random() < 0.25
        )  # all loops are whole and nearly all indices plain, as in a neural network
        self.main_type = rng.choice(
            [
                "f32",
                "f32",
                "i32",
                "i32",
                rng.choice(FLOATS),
                rng.choice(INTEGERS),
                rng.choice(ALL_TYPES),
            ]
        )
        self.buffers, self.params, self.allocs, self.lines, self.values = {}, {}, [], [], []

    def chance(self, odds):
        return self.rng.random() < odds

    def new_buffer(self, stem, extents, dtype=None):
        name = f"{stem}{len(self.buffers)}"
        dtype = dtype or (
            self.main_type
            if self.chance(0.85)
            else self.rng.choice([*FLOATS, *INTEGERS, "boolean"])
        )
        declared = f"{dtype}[{', '.join(f'{extent} + 2' for extent in extents) or '()'}]"
        if stem == "T":
            self.allocs.append(f"{name} = tir.alloc({declared})")
        else:
            self.params[name] = declared
        self.buffers[name] = extents
        return name

    def data_index(self, loops):
        """0 or 1."""
        self.params["Index"] = "i32[3]"
        return f"Index[{self.rng.choice(loops).var} % 3]"

    def index(self, extent, loops, used):
        rng, fitting = self.rng, [loop for loop in loops if loop.extent == extent]
        if not fitting or self.chance(0.04):
            if not loops or self.chance(0.3):
                return str(rng.randrange(2))
            a, b = rng.choice(loops).var, rng.choice(loops).var
            return rng.choice(
                [
                    f"{a} % 2",
                    f"({a} + {b}) % 2",
                    f"{a} // 3 % 2",
                    hashed(rng, a, 2),
                    self.data_index(loops),
                ]
            )
        loop = rng.choice([loop for loop in fitting if loop not in used] or fitting)
        used.append(loop)
        if self.is_regular or self.chance(0.6):
            return loop.var
        shifted = [] if loop.is_whole else [f"{loop.var} + 1", f"{loop.var} + 2"] * 3
        windows = [
            f"{loop.var} + {one.var}"
            for one in loops
            if one.extent in ("1", "2", "3") and not (one.is_whole or loop.is_whole)
        ] * 4
        return rng.choice(
            [
                *shifted,
                *windows,
                f"{loop.var} // 2",
                f"{loop.stop} - 1 - {loop.var}",
                f"{loop.var} // 2 * 2",
            ]
        )

    def element(self, name, loops):
        used = []
        indices = ", ".join(self.index(extent, loops, used) for extent in self.buffers[name])
        return f"{name}[{indices or '()'}]"

    def load(self, loops, readable):
        temporaries = [name for name in readable if name[0] == "T"]
        if loops and self.chance(0.06):  # a stencil
            name = self.rng.choice(
                temporaries or [self.new_buffer("A", [loop.extent for loop in loops[:2]])]
            )
            return f"({' + '.join(self.element(name, loops) for _ in range(3))})"
        if self.values and self.chance(0.4):
            return self.rng.choice(self.values)
        if temporaries and self.chance(0.55):
            return self.element(
                temporaries[-1] if self.chance(0.7) else self.rng.choice(temporaries), loops
            )
        if readable and self.chance(0.35):
            return self.element(self.rng.choice(readable), loops)
        own = self.rng.sample(loops, self.rng.randint(min(len(loops), 1), min(len(loops), 3)))
        return self.element(self.new_buffer("A", [loop.extent for loop in own]), loops)

    def condition(self, loops, readable):
        if not loops or self.chance(0.25):
            return f"{self.load(loops, readable)} > 0"
        a, b = self.rng.choice(loops), self.rng.choice(loops)
        options = [
            "{a} <= {b}",
            "{a} % 2 == 0",
            "{a} >= 1",
            "{a} + {b} < 5",
            "{a} != {b} + 1",
            "{a} < {stop} - 1",
            "{a} * {b} < 6",
            self.rng.choice(
                ["{a} - {b} > -2", "-{a} // 2 >= -1", hashed(self.rng, a.var, 3) + " != 1"]
            ),
        ]
        return self.rng.choice(options).format(a=a.var, b=b.var, stop=a.stop)

    def expression(self, loops, readable, depth=2):
        if depth == 0 or self.chance(0.3):
            return self.load(loops, readable)
        a, b = (self.expression(loops, readable, self.rng.randrange(depth)) for _ in "ab")
        options = [
            "({a} + {b})",
            "({a} * {b})",
            "({a} * {b})",
            "({a} - {b})",
            "tir.maximum({a}, {b})",
            "({a} + 1)",
            "abs({a})",
        ]
        options += [
            "({a} if {test} else {b})",
            "({a} if {test} else 0)",
            "({a} + {var})",
            "({a} // 2)",
            "{cast}({a})",
            "({a} * s)",
        ]
        # Large values are brought back to small ones, as a sum of large floats would depend on its
        # order.
        literals = [
            "({a} * {edge} % 7)",
            "({a} if {b} < {edge} else 1)",
            "({a} + {hash})",
            "({a} * -3)",
            "({a} // -2)",
            "tir.copysign({a}, -1)",
            "tir.popcount(i16({a} > 0) * 11 - 5)",
            "tir.bitcast(tir.bitcast(f64({a}), u64) ^ 2**63, f64)",
        ]
        chosen = self.rng.choice(literals if self.chance(0.12) else options)
        self.params |= {"s": self.main_type} if "* s" in chosen else {}
        test = self.condition(loops, readable) if "{test}" in chosen else ""
        var = self.rng.choice(loops).var if loops else 2
        edge, small = edge_of(self.rng, self.main_type), hashed(self.rng, var, 5)
        return chosen.format(
            a=a, b=b, test=test, var=var, cast=self.main_type, edge=edge, hash=small
        )

    def header(self, loop, outer):
        """The range is inside the loop's extent."""
        if loop.is_whole or self.chance(0.8):
            return f"for {loop.var} in range({loop.stop})"
        same = [one.var for one in outer if one.extent == loop.extent and not one.is_whole]
        options = [
            f"1, {loop.stop}",
            *(f"{var} + 1" for var in same),
            *(f"{var}, {loop.stop}" for var in same),
        ] * 2
        if outer and self.chance(0.3):
            options = [
                f"{self.data_index(outer)}, {loop.stop}",
                f"tir.minimum({self.data_index(outer)} * 3, {loop.stop})",
            ]
        return f"for {loop.var} in range({self.rng.choice(options)})"

    def value(self, loops, readable):
        if self.chance(0.55):
            return self.expression(loops, readable)
        inner, clauses = list(loops), ""
        for var in "kr"[: 1 + self.chance(0.25)]:
            loop = Loop(var, self.rng.choice(self.extents), self.is_regular)
            clauses += f" {self.header(loop, inner)}"
            inner.append(loop)
        clauses += f" if {self.condition(inner, readable)}" if self.chance(0.15) else ""
        reducer = self.rng.choice(REDUCERS[: 5 if self.chance(0.6) else None])
        term = self.load(inner, readable) if reducer == "prod" else self.expression(inner, readable)
        return f"tir.{reducer}({term}{clauses})" + " + 1" * self.chance(0.1)

    def nest(self, is_last):
        rng, defines = self.rng, not is_last and self.chance(0.7)
        loops = [
            Loop(var, rng.choice(self.extents), defines or self.is_regular)
            for var in "ijl"[: rng.choice([1, 2, 2, 2, 3])]
        ]
        ready, self.values = list(self.buffers), []
        for depth, loop in enumerate(loops):
            self.lines.append(f"{' ' * depth}{self.header(loop, loops[:depth])}:")
            for _ in range(1 + self.chance(0.25) if loop is loops[-1] else self.chance(0.12)):
                self.statement(loops[: depth + 1], ready, defines, " " * (depth + 1))

    def statement(self, loops, readable, defines, indent):
        rng = self.rng
        if self.chance(0.1):
            self.lines.append(f"{indent}x{len(self.lines)} = {self.value(loops, readable)}")
            self.values.append(f"x{len(self.lines) - 1}")
        value, written = self.value(loops, readable), [name for name in readable if name[0] in "BT"]
        if defines:
            own = rng.sample(loops, len(loops)) if self.chance(0.2) else loops
            name = self.new_buffer("T", [loop.extent for loop in own])
            self.lines.append(f"{indent}{name}[{', '.join(loop.var for loop in own)}] = {value}")
            readable += [name] * self.chance(0.3)
            return
        own = loops if self.chance(0.7) else rng.sample(loops, rng.randint(0, len(loops)))
        name = (
            rng.choice(written)
            if written and self.chance(0.3)
            else self.new_buffer("B", [loop.extent for loop in own])
        )
        target = self.element(name, loops)
        forms = (
            ["{0} = {1}"] * 5
            + ["{0} += {1}"] * 3
            + ["{0} = tir.maximum({0}, {1})", "{0} = {2} + {1}", "{0} = {2} - {1}"]
        )
        line = rng.choice(forms).format(target, value, self.element(name, loops))
        if self.chance(0.15):
            self.lines.append(f"{indent}if {self.condition(loops, readable)}: {line}")
            if self.chance(0.4):
                self.lines.append(f"{indent}else: {target} = {self.element(name, loops)}")
        else:
            self.lines.append(indent + line)
        readable += [name] * (name not in readable)

    def text(self):
        count = self.rng.choice([1, 1, 2, 2, 2, 3])
        for at in range(count):
            self.nest(is_last=at == count - 1)
        for size in sorted({"M", "N"} & set(self.extents)):
            if not any(size in declared for declared in self.params.values()):
                self.new_buffer("A", [size])
        signature = ", ".join(f"{name}: {declared}" for name, declared in self.params.items())
        return "\n ".join([f"def f({signature}):", *self.allocs, *self.lines])


def random_program(rng):
    return Writer(rng).text()
