"""Draws programs with reductions that depend on one another, and the steps that only they
accept.
"""

import contextlib

import tir


def random_softmax(rng):
    rows, keys = (rng.choice([name, name, 1, 5, 8, 9]) for name in "MN")
    score = rng.choice(
        [
            "A[i, k]",
            "A[i, k] / 2",
            "f32(Whole[i, k]) / 4",
            "A[i, k] + V[k, 0]",
            "2 * tir.tanh(A[i, k])",
        ]
    )
    tests = [
        "k <= i",
        "k < i",
        "i - 2 <= k <= i",
        "k < 5",
        "Keep[i, k]",
        "Keep[i, k // 4]",
        "k <= Whole[i, 0]",
        "Keep[i, k] and k <= i + 1",
        "(i + k // 4) % 2 == 0",
    ]
    mask, fill = rng.choice(tests), rng.choice(["-tir.inf", "-tir.inf", "-1e30", "-8"])
    score = rng.choice(
        [score, *[f"{score} if {mask} else {fill}"] * 3, f"{score} + (0.0 if {mask} else {fill})"]
    )
    clause = rng.choice(
        [f"for k in range({keys})"] * 5 + [f"for k in range({keys}) if {rng.choice(tests)}"]
    )
    clause = rng.choice([clause] * 7 + [f"for k in range(1, tir.minimum(i + 1, {keys}))"])
    shift = rng.choice(
        ["Top[i]"] * 4 + ["tir.maximum(Top[i], 1)", "(Top[i] if abs(Top[i]) < tir.inf else 0)"]
    )
    weight = rng.choice(
        [f"tir.exp(X[i, k] - {shift})"] * 3
        + [f"tir.exp2((X[i, k] - {shift}) / 2)", f"X[i, k] - {shift}"]
    )
    term = rng.choice(
        ["E[i, k] / Sum[i] * V[k, d]", "V[k, d] * (E[i, k] / (Sum[i] + 1))", "E[i, k] * V[k, d]"]
    )
    return f"""
def f(
    A: f32[{rows}, {keys}],
    Whole: i8[{rows}, {keys}],
    Keep: boolean[{rows}, {keys}],
    V: f32[{keys}, 3],
    Out: f32[{rows}, 3]
):
 X = tir.alloc(f32[{rows}, {keys}])
 E = tir.alloc(f32[{rows}, {keys}])
 Top = tir.alloc(f32[{rows}])
 Sum = tir.alloc(f32[{rows}])
 for i, k in tir.grid({rows}, {keys}):
  X[i, k] = {score}
 for i in range({rows}):
  Top[i] = tir.max(X[i, k] {clause})
{rng.choice(["", f" for i in range({rows}):"])}
  for k in range({keys}):
   E[i, k] = {weight}
  Sum[i] = tir.sum(E[i, k] {clause})
 for i, d in tir.grid({rows}, 3):
  Out[i, d] = tir.sum({term} {clause})
"""


def take_softmax_steps(sch, rng, take):
    def perhaps(chance, name, *args, **keywords):
        with contextlib.suppress(tir.ScheduleError):
            return take(name, *args, **keywords) if rng.random() < chance else None

    perhaps(
        0.4, "rewrite_mask", "X", rng.choice(["add", "select"]), rng.choice([[], ["A"], ["A", "V"]])
    )
    factors = [rng.choice([1, 4]), rng.choice([1, 3, 4])]
    for name, own in (
        {"Top": factors, "Sum": factors, "Out": [factors[0], 2, factors[1]]}.items()
        if rng.random() < 0.3
        else ()
    ):
        perhaps(0.8, "pad_einsum", name, own)
    rows, keys = sch.get_loops("Top")
    keys, *inner = perhaps(0.8, "split", keys, [None, rng.choice([2, 4])]) or [keys]
    if tiles := perhaps(0.4, "split", rows, [None, rng.choice([2, 4])]):
        perhaps(0.8, "reorder", keys, tiles[1])
    keys = rng.choice([keys] * 5 + inner)
    for name in rng.choice([["Sum", "Out"]] * 4 + [["Out", "Sum"], ["Sum"]]):
        perhaps(1, "fuse_reductions", name, keys)
    perhaps(0.6, "compute_at", "X", keys, whole_tiles=rng.random() < 0.5)
    finite = rng.choice([["V"], ["V"], ["V", "A"], []])
    perhaps(0.7, "skip_neutral", keys, finite, by_data=rng.random() < 0.5)
