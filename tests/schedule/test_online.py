import numpy as np
import pytest
from plain_python import refused, schedule

import tir
from tir.codegen import build, validate

ROWS = """
def f(A: f32[M, N], V: f32[N, 3], Keep: boolean[M, N], Out: f32[M, 3]):
    Top = tir.alloc(f32[M])
    Sum = tir.alloc(f32[M])
    for i in range(M):
        Top[i] = {top}
    for i in range(M):
        Sum[i] = tir.sum({term} for k in range(N))
    for i, d in tir.grid(M, 3):
        Out[i, d] = tir.sum({weighted} for k in range(N))
"""
PLAIN = {"top": "tir.max(A[i, k] for k in range(N))", "term": "tir.exp(A[i, k] - Top[i])"}
MASKED = "tir.max(A[i, k] for k in range(N) if Keep[i, k])"
FORMS = {
    "softmax": {},
    "base two": {"term": "tir.exp2(A[i, k] - Top[i])"},
    "a power of ten": {"term": "10 ** (A[i, k] - Top[i])"},
    "scaled after the maximum": {"term": "tir.exp(A[i, k] / 4 - Top[i] / 4)"},
    "scaled before the maximum": {
        "top": "tir.max(A[i, k] / 4 for k in range(N))",
        "term": "tir.exp(A[i, k] / 4 - Top[i])",
    },
    "a minimum": {"top": "tir.min(A[i, k] for k in range(N))", "term": "tir.exp(Top[i] - A[i, k])"},
    "squared": {"term": "tir.exp(A[i, k] - Top[i]) ** 2"},
    "a floor under the maximum": {"term": "tir.exp(A[i, k] - tir.maximum(Top[i], 2))"},
    "an infinite maximum taken as 0": {
        "term": "tir.exp(A[i, k] - (Top[i] if abs(Top[i]) < tir.inf else 0))"
    },
    "masked terms": {"top": MASKED, "term": "(tir.exp(A[i, k] - Top[i]) if Keep[i, k] else 0)"},
    "a mask inside the exponential": {
        "top": MASKED,
        "term": "tir.exp(A[i, k] - Top[i] if Keep[i, k] else -tir.inf)",
    },
    "masked weights": {
        "top": MASKED,
        "term": "(tir.exp(A[i, k] - Top[i]) if Keep[i, k] else 0)",
        "weighted": "(tir.exp(A[i, k] - Top[i]) / Sum[i] if Keep[i, k] else 0) * V[k, d]",
    },
    "a strict triangle": {
        "top": "tir.max(A[i, k] for k in range(N) if k < i)",
        "term": "(tir.exp(A[i, k] - Top[i]) if k < i else 0)",
        "weighted": "(tir.exp(A[i, k] - Top[i]) / Sum[i] * V[k, d] if k < i else 0)",
    },
}


def rows(**parts):
    parts = PLAIN | parts
    return ROWS.format(**{"weighted": f"{parts['term']} / Sum[i] * V[k, d]"} | parts)


def fused(text, tile=4):
    sch = schedule(text)
    ko, _ = sch.split(sch.get_loops("Top")[1], [None, tile])
    for name in ("Sum", "Out"):
        sch.fuse_reductions(name, ko)
        assert ko in sch.get_loops(name)
    return sch


def hostile(n):
    rng = np.random.default_rng(n)
    a, keep = rng.standard_normal((9, n), np.float32), rng.random((9, n)) < 0.6
    a[1, :5], a[2], a[3, :9], a[4], keep[5], keep[6, :6] = (
        -np.inf,
        -np.inf,
        -1e30,
        a[4] - 300,
        False,
        False,
    )
    a[7, n // 2 :], a[8, n // 2 : n // 2 + 1] = a[7, n // 2 :] + 20, np.nan
    return a, rng.standard_normal((n, 3), np.float32), keep


@pytest.mark.parametrize("form", FORMS)
def test_the_fused_form_gives_what_was_written_on_infs_nans_and_empty_rows(form):
    program = tir.parse(text := rows(**FORMS[form]))
    kernel = build((sch := fused(text)).program)
    assert tir.parse(str(sch.program)) == sch.program
    for n in (0, 1, 4, 11):
        a, v, keep = hostile(n)
        if form == "a minimum":
            a = -a
        np.testing.assert_allclose(
            kernel(a, v, keep),
            tir.interpret(program, a, v, keep),
            rtol=2e-5,
            atol=2e-6,
            err_msg=f"N={n}",
        )


def test_weights_have_the_precision_of_the_exponential_as_written():
    text = rows(term="tir.exp2((f64(A[i, k]) - f64(Top[i])) / 3)").replace(
        "(f32[M])\n    for", "(f64[M])\n    for"
    )
    text, args = text.replace("Out: f32", "Out: f64"), hostile(11)
    np.testing.assert_allclose(
        build(fused(text).program)(*args), tir.interpret(tir.parse(text), *args), rtol=1e-12
    )


def test_a_tiny_divisor_is_not_inverted():
    sch = schedule(
        rows(top="tir.sum(A[i, k] for k in range(N))", weighted="A[i, k] / Top[i] * V[k, d]")
    )
    sch.fuse_reductions("Out", sch.get_loops("Top")[1])
    args = (
        np.full((1, 4), 2.0**-140, np.float32),
        np.ones((4, 3), np.float32),
        np.ones((1, 4), bool),
    )
    assert (build(sch.program)(*args) == 1).all()


def test_the_exponential_runs_once_for_each_term():
    assert str(fused(rows())).count("tir.exp(A[") == 1


def test_an_online_softmax_one_element_at_a_time():
    sch = schedule("""
def softmax(A: f32[M, N], B: f32[M, N]):
    for i in range(M):
        top = tir.max(A[i, k] for k in range(N))
        total = tir.sum(tir.exp(A[i, k] - top) for k in range(N))
        for j in range(N):
            B[i, j] = tir.exp(A[i, j] - top) / total
""")
    original = sch.program
    sch.fuse_reductions("total_sum", sch.get_loops("top_max")[1])
    validate(sch.program, original)


def test_a_norm_joins_the_product_that_follows_it():
    sch = schedule(
        text := rows(
            top="tir.sum(A[i, k] ** 2 for k in range(N))",
            weighted="A[i, k] * tir.rsqrt(Top[i]) * V[k, d]",
        )
    )
    sch.fuse_reductions("Out", sch.split(sch.get_loops("Top")[1], [None, 4])[0])
    validate(
        sch.program, tir.parse(text), inputs={"A": lambda rng, shape, _: rng.standard_normal(shape)}
    )


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (
            {"term": "(A[i, k] - Top[i]) ** 2"},
            r"no factor repairs a running sum of `A\[i, k\] - Top\[i\]`",
        ),
        ({"term": "tir.exp(A[i, k] * Top[i])"}, "no factor repairs"),
        ({"term": "tir.exp((A[i, k] - Top[i]) ** 2)"}, "no factor repairs"),
        (
            {"term": "tir.exp(V[k, 0] - Top[i])"},
            r"is not a function of `A\[i, k\]`.*could overflow",
        ),
        ({"term": "tir.exp(Top[i] - A[i, k])"}, "is not greatest at Top"),
        ({"term": "(A[i, k] / Top[i]) ** 2"}, "the running sum could overflow"),
        (
            {"term": "(tir.exp(A[i, k] - Top[i] / 2) if k < 3 else 0)"},
            "may be none of the sum's terms",
        ),
        ({"term": "A[i, k]"}, "uses no result of a whole reduction over loop k"),
        ({"term": "tir.exp(A[i, k] - Top[0])"}, "does not reduce along the rows"),
        ({"top": "tir.max(A[i, k] for k in range(N - 1))"}, "has terms where block Top has none"),
    ],
)
def test_refusals_say_why(parts, reason):
    sch = schedule(rows(**parts))
    with refused(sch, reason):
        sch.fuse_reductions("Sum", sch.get_loops("Top")[1])


def test_an_input_that_changes_in_between_is_refused():
    sch = schedule(
        rows()
        .replace(
            "    for i in range(M):\n        Sum",
            "        A[i, 0] = 0\n    for i in range(M):\n        Sum",
        )
        .replace("M, N], V", "M, N + 1], V")
    )
    with refused(
        sch,
        r"final when they are read, but .*block A at .* writes A\[\d+, 0\], which block Top_weight",
    ):
        sch.fuse_reductions("Sum", sch.get_loops("Top")[1])
