"""Draws blocks that take turns on a few elements, so that each read's source is hard to tell."""


def random_overwrites(rng):
    def index(loops):
        var = rng.choice(loops)
        return rng.choice(["0", "0", "0", "1", f"{var} % 2", f"({var} + {loops[0]}) // 2 % 2"])

    def guard(loops):
        var, other = rng.choice(loops), rng.choice([*loops, "N - 2"])
        value = rng.choice([rng.randint(0, 4)] * 4 + [f"{other} + 1"])
        return rng.choice([f"{var} == {value}"] * 3 + [f"{var} < {value}", f"{var} != {value}"])

    def statement(loops):
        element, result = f"T[{index(loops)}]", f"B[{loops[0]}, {loops[-1]}]"
        value = f"A[{rng.choice(loops)}] + {rng.randint(1, 9)}"
        stores = [f"{element} = {value}", f"{element} += {value}", f"{result} -= {element}"]
        store = rng.choices(stores, [3, 1, 2])[0]
        tests = [guard(loops) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
        return f"if {' and '.join(tests)}: {store}" if tests else store

    def nest(outer):
        loops = [*outer, "ijk"[len(outer)]]
        bounds = rng.choice(["5", "5", "3", "1", "2, 3", "tir.minimum(N, 5)", *outer])
        lines = []
        for _ in range(rng.randint(1, 3) if outer else rng.randint(2, 4)):
            lines += nest(loops) if rng.random() < 0.5 - 0.2 * len(loops) else [statement(loops)]
        return [f"for {loops[-1]} in range({bounds}):", *(f" {line}" for line in lines)]

    start = ["T = tir.alloc(i32[2])", "for i in range(2): T[i] = A[i]"]
    end = ["for i in range(2): B[i, 5] = T[i]"] * rng.randint(0, 1)
    return "\n ".join(["def f(A: i32[N + 5], B: i32[5, 6]):", *start, *nest([]), *end])
