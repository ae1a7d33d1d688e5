import numpy as np
import pytest
from plain_python import refused, schedule

import tir
from tir.codegen import build, validate
from tir.schedule import Trace

TEXT = """
def f(S: {dtype}[N, N], V: f32[N], Keep: boolean[N, N], Out: f32[N]):
    X = tir.alloc(f32[N, N])
    Top = tir.alloc(f32[N])
    for i, j in tir.grid(N, N):
        X[i, j] = {score}
    for i in range(N):
        Top[i] = tir.max(X[i, j] for j in range(N))
    for i in range(N):
        Out[i] = tir.sum(tir.exp(X[i, j] - Top[i]) * V[j] for j in range(N))
"""


def masked(score, dtype="f32"):
    return schedule(TEXT.format(score=score, dtype=dtype))


def tiled(score):
    original = (sch := masked(score)).program
    (io, ii), (jo, ji) = (sch.split(loop, [None, 4]) for loop in sch.get_loops("Top"))
    sch.reorder(io, jo, ii, ji)
    sch.fuse_reductions("Out", jo)
    sch.compute_at("X", jo)
    return sch, jo, original


def keys_read(program, row, keep=True):
    """The first key of each tile whose values reach a row."""
    kernel, scores, keep = build(program), np.zeros((16, 16), np.float32), np.full((16, 16), keep)
    poisoned = (
        np.where(np.arange(16) == key, np.nan, 1).astype(np.float32) for key in range(0, 16, 4)
    )
    return [4 * at for at, v in enumerate(poisoned) if np.isnan(kernel(scores, v, keep)[row])]


@pytest.mark.parametrize(
    ("score", "finite", "read"),
    [
        ("S[i, j] if j <= i else -tir.inf", ["V"], [0, 4, 8]),
        ("S[i, j] if i - 3 <= j <= i and Keep[i, j] else -tir.inf", ["V"], [4, 8]),
        ("S[i, j] + (0.0 if j <= i else -tir.inf)", ["V", "S"], [0, 4, 8]),
        ("S[i, j] if j <= i and Keep[i, j] else -1e30", ["V"], [0, 4, 8]),
        ("S[i, j] if i - 3 <= j <= i else -1e30", ["V"], [0, 4, 8]),
        ("S[i, j] if j <= i else -20", ["V"], [0, 4, 8, 12]),
    ],
)
def test_only_tiles_that_add_nothing_are_skipped(score, finite, read):
    sch, keys, original = tiled(score)
    sch.skip_neutral(keys, assume_finite=finite)
    assert keys_read(sch.program, row=9) == read
    assert tir.parse(str(sch.program)) == sch.program and f"assume_finite={finite}" in str(
        sch.trace
    )
    Trace.from_json(sch.trace.to_json()).apply(again := masked(score))
    validate(again.program, original, sizes=[{"N": n} for n in (0, 3, 14)])
    assert build(sch.program).scratch_bytes(N=1000) < 20_000


def test_the_hidden_rest_of_a_tile_is_skipped_too():
    sch, _, original = tiled("S[i, j] if j <= i else -tir.inf")
    sch.skip_neutral(sch.get_loops("Out")[-1], assume_finite=["V"])
    scores, v = np.zeros((4, 4), np.float32), np.array([1, 1, np.nan, 1], np.float32)
    assert np.isnan(build(sch.program)(scores, v, scores > 0)).tolist() == [
        False,
        False,
        True,
        True,
    ]
    validate(sch.program, original, sizes=[{"N": 7}])


def test_a_row_with_nothing_but_a_finite_fill_still_sees_all_keys():
    sch, keys, _ = tiled("S[i, j] if j <= i and Keep[i, j] else -1e30")
    sch.skip_neutral(keys, assume_finite=["V"])
    assert keys_read(sch.program, row=1, keep=False) == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("score", "finite", "reason"),
    [
        (
            "S[i, j] if j <= i else -tir.inf",
            [],
            r"block Out has the term .*V\[j\].*see assume_finite",
        ),
        ("S[i, j] + (0.0 if j <= i else -tir.inf)", ["V"], "may add something"),
        (
            "S[i, j] if Keep[i, j] else -tir.inf",
            ["V"],
            "each iteration of loop jo may add something",
        ),
        ("S[i, j]", ["W"], "no buffer named 'W'"),
        ("S[i, j]", "V", "a list of buffers"),
    ],
)
def test_skipping_is_refused(score, finite, reason):
    sch, keys, _ = tiled(score)
    with refused(sch, reason):
        sch.skip_neutral(keys, assume_finite=finite)


def test_a_triangular_product_of_integers_needs_no_assumption():
    original = (
        sch := schedule("""
def f(A: i32[N, N], V: i32[N], B: i32[N]):
    for i in range(N):
        B[i] = tir.sum((A[i, k] if k < i else 0) * V[k] for k in range(N))
""")
    ).program
    sch.skip_neutral(sch.get_loops("B")[1])
    assert not sch.program.finite and sch.get("B").where
    validate(sch.program, original)


@pytest.mark.parametrize(
    ("score", "dtype", "form", "options", "expected"),
    [
        (
            "S[i, j] if Keep[i, j] else -tir.inf",
            "f32",
            "add",
            {"assume_finite": ["S"]},
            "S[i, j] + (f32(0.0) if Keep",
        ),
        ("-1e30 if Keep[i, j] else f32(S[i, j]) / 8", "i32", "add", {}, "if not Keep[i, j]"),
        (
            "f32(S[i, j]) + (1 - f32(Keep[i, j])) * -1e30",
            "i8",
            "select",
            {},
            "f32(S[i, j]) if Keep[i, j] else f32(-1e+30)",
        ),
        ("f32(S[i, j]) + (1.0 - Keep[i, j]) * -1e30", "i8", "select", {}, "if Keep[i, j] else"),
        (
            "3 * tir.tanh(S[i, j]) - (0 if j <= i else 1e9)",
            "f32",
            "select",
            {"assume_finite": ["S"]},
            "if j <= i else f32(-1",
        ),
    ],
)
def test_forms_that_are_provably_equal(score, dtype, form, options, expected):
    original = (sch := masked(score, dtype)).program
    sch.rewrite_mask("X", form, **options)
    assert expected in str(sch)
    validate(sch.program, original, sizes=[{"N": 1}, {"N": 6}])


def test_a_small_fill_needs_both_assumptions_by_name():
    original = (sch := masked("S[i, j] if j <= i else -1e4")).program
    with refused(sch, r"NaN or \+inf under the mask.*assume_finite"):
        sch.rewrite_mask("X", "add")
    with refused(sch, r'a row with no kept score has another softmax.*assume=\["no_masked_row"\]'):
        sch.rewrite_mask("X", "add", assume_finite=["S"])
    with refused(sch, "block X has no mask that is the sum"):
        sch.rewrite_mask("X", "select")
    sch.rewrite_mask("X", "add", assume_finite=["S"], assume=["no_masked_row"])
    validate(sch.program, original, sizes=[{"N": 6}])


def test_the_assumption_about_rows_is_only_for_a_softmax():
    sch = schedule(
        TEXT.format(score="S[i, j] if j <= i else -1e4", dtype="f32").replace("* V[j]", "* X[i, j]")
    )
    with refused(sch, "block Out reads the masked scores as they are"):
        sch.rewrite_mask("X", "add", assume_finite=["S"], assume=["no_masked_row"])


@pytest.mark.parametrize(
    ("score", "finite", "read"),
    [
        ("S[i, j] if Keep[i, j] else -tir.inf", ["V"], [4, 12]),
        ("-tir.inf if not Keep[i, j] or j > i else S[i, j]", ["V"], [4]),
        ("S[i, j] + (0.0 if Keep[i, j] else -tir.inf)", ["V", "S"], [4, 12]),
    ],
)
def test_a_mask_of_data_is_tested_tile_by_tile(score, finite, read):
    sch, keys, original = tiled(score)
    sch.skip_neutral(keys, assume_finite=finite, by_data=True)
    assert keys_read(sch.program, row=9, keep=np.isin(np.arange(16), [7, 12])) == read
    Trace.from_json(sch.trace.to_json()).apply(again := masked(score))
    validate(again.program, original, sizes=[{"N": n} for n in (0, 3, 14)])


def test_a_mask_that_may_round_otherwise_is_not_tested():
    sch, keys, _ = tiled("S[i, j] if S[i, j] * S[j, i] + 1 > 0 else -tir.inf")
    with refused(sch, "may add something"):
        sch.skip_neutral(keys, assume_finite=["V"], by_data=True)
