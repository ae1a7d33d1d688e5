"""`validate` passes what is right and fails what is wrong."""

import numpy as np
import pytest
from plain_python import MATMUL, schedule

import tir
from tir.codegen import validate
from tir.codegen.c import runner
from tir.schedule import Schedule

INCREMENT = "def f(A: f32[N], B: f32[N]):\n for i in range(N):\n  B[i] = A[i] + 1"
ROW_SUMS = (
    "def f(A: f32[M, K], W: f32[M], S: f32[M]):\n for i in range(M):\n  S[i] = tir.sum(A[i, k] *"
    " W[i] for k in range(K))"
)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.fixture
def plant(monkeypatch):
    """Edits the generated C, as a bug in the back end would."""
    emit = runner.emit
    return lambda old, new: monkeypatch.setattr(
        runner, "emit", lambda *args: edited(emit(*args), old, new)
    )


def test_sizes_surround_each_factor():
    sch = schedule(MATMUL)
    sch.pad_einsum("C", [6, 1, 1])
    sch.split(sch.get_loops("C")[2], [None, 10])
    tried = validate(sch.program, tir.parse(MATMUL)).sizes
    assert {one["M"] for one in tried} >= {0, 1, 5, 6, 7} and {one["K"] for one in tried} >= {
        0,
        1,
        9,
        10,
        11,
    }


def test_sizes_surround_the_factor_of_a_fused_loop():
    sch = schedule(text := "def f(A: f32[M, N]):\n for i, j in tir.grid(M, N):\n  A[i, j] += 1")
    sch.split(sch.fuse(*sch.get_loops("A")), [None, 64])
    assert any(
        64 < one["M"] * one["N"] < 640 and 65 in one.values()
        for one in validate(sch.program, tir.parse(text)).sizes
    )


def test_sizes_surround_the_tile_of_a_layout():
    sch = schedule(INCREMENT)
    sch.transform_layout("B", lambda i: (i // 32, i % 32))
    assert {one["N"] for one in validate(sch.program, lambda a: a + 1).sizes} >= {31, 32, 33}


def test_sizes_respect_asserts():
    program = tir.parse(edited(INCREMENT, "\n for", "\n assert N % 8 == 0 and N > 0\n for"))
    assert all(one["N"] in (8, 16, 24) for one in validate(program, lambda a: a + 1).sizes)


@pytest.mark.parametrize(
    "reference",
    [
        lambda a, b: a @ b,
        np.matmul,
        np.dot,
        lambda a, b, c: np.copyto(c, a @ b),
        lambda a, b, c: a @ b,
    ],
)
def test_a_numpy_reference(reference):
    assert validate(tir.parse(MATMUL), reference, sizes=[{"M": 2, "N": 3, "K": 3000}]).runs == 4


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64", "i8"])
def test_rounding_in_another_order_passes(name):
    sch = schedule(text := MATMUL.replace("f32", name))
    sch.vectorize(sch.get_loops("C")[2])
    assert validate(sch.program, tir.parse(text), sizes=[{"M": 7, "N": 5, "K": 2001}]).runs


def test_a_dropped_guard(plant):
    sch = schedule(INCREMENT)
    sch.split(sch.get_loops("B")[0], [None, 4])
    plant("ii < tir_ii_stop", "ii < 4")
    with pytest.raises(
        tir.ValidationError,
        match="f at N=5, seed 0.*crashed: it touched element 5 of A, which has 5",
    ):
        validate(sch.program, lambda a: a + 1)


def test_a_wrong_fill():
    sch = schedule(text := edited(ROW_SUMS, "sum(A[i, k] * W[i]", "max(A[i, k]"))
    sch.pad_einsum("S", [1, 4])
    with pytest.raises(
        tir.ValidationError, match=r"seed 7.*S\[\d+\] is 0.0, but the reference gives -"
    ):
        validate(tir.parse(edited(str(sch.program), "-tir.inf", "0")), tir.parse(text), seed=7)


def test_a_fill_that_is_wrong_only_beside_an_inf():
    zeros = edited(
        ROW_SUMS,
        "A[i, k] * W[i] for k in range(K)",
        "(A[i, k] if k < K else 0) * W[i] for k in range(K + 1)",
    )
    with pytest.raises(tir.ValidationError, match="on infs and NaNs: .* is nan"):
        validate(tir.parse(zeros), tir.parse(ROW_SUMS), sizes=[{"M": 9, "K": 1}])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("i < N", "i <= N", "touched element 5 of A"),
        ("B[i] =", "if (!i) B[-1] = 0; B[i] =", "touched element -1 of B"),
        ("B[i] =", "((f32*)A)[i] = B[i] =", "wrote to its input A"),
        ("i = 0", "i = 1", r"B\[0\] is nan"),
        ("B[i] =", "B[i] +=", r"B\[0\] is nan"),
        ("B[i] =", "__builtin_trap(), B[i] =", "the kernel crashed"),
    ],
)
def test_a_kernel_that_strays(plant, old, new, message):
    plant(old, new)
    with pytest.raises(tir.ValidationError, match=message):
        validate(tir.parse(INCREMENT), lambda a: a + 1)


def test_temporaries_are_poisoned(plant):
    sch = schedule(INCREMENT)
    sch.cache_read("B", "A")
    plant("A_global[i] = A[i];", "")
    with pytest.raises(tir.ValidationError, match=r"B\[0\] is nan"):
        validate(sch.program, lambda a: a + 1)


@pytest.mark.parametrize(
    ("name", "wrong", "depth"),
    [
        ("f32", "range(1, K)", 20000),
        ("bf16", "range(1, K)", 64),
        ("i32", "range(1, K)", 64),
        ("f64", "range(K) if k != 7", 64),
    ],
)
def test_one_missing_term_is_no_rounding(name, wrong, depth):
    text = MATMUL.replace("f32", name)
    with pytest.raises(tir.ValidationError, match="elements are wrong"):
        validate(
            tir.parse(edited(text, "range(K)", wrong)),
            tir.parse(text),
            sizes=[{"M": 4, "N": 4, "K": depth}],
        )


def test_a_half_output_does_not_loosen_the_others():
    text = (
        "def f(A: f32[N], B: f32[N], H: bf16[N]):\n for i in range(N):\n  B[i] = A[i]\n  H[i] ="
        " A[i]"
    )
    with pytest.raises(tir.ValidationError, match=r"B\[\d+\] is"):
        validate(tir.parse(edited(text, "B[i] = A[i]", "B[i] = A[i] * 1.01")), tir.parse(text))


def test_large_integers_are_compared_exactly():
    program = tir.parse("def f(A: i64[N], B: i64[N]):\n for i in range(N):\n  B[i] = A[i] + 2**60")
    with pytest.raises(tir.ValidationError, match="elements are wrong"):
        validate(program, lambda a: a + 2**60 + 1)


def test_inputs_of_the_users_own():
    gather = tir.parse(
        "def f(A: f32[M], I: i32[N], B: f32[N]):\n assert M > 0\n for i in range(N):\n  B[i] ="
        " A[I[i]]"
    )
    for indices in (0, np.zeros(3), lambda rng, shape, sizes: rng.integers(sizes["M"], size=shape)):
        assert validate(gather, lambda a, at: a[at], inputs={"I": indices}).runs
    with pytest.raises(tir.ValidationError, match="pass inputs="):
        validate(gather, gather)


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        (3, {}, "a program or a function"),
        (tir.parse(MATMUL), {}, "take different arguments"),
        (lambda a: None, {}, "must return B"),
        (lambda a: a[1:], {}, "gives shape"),
        (abs, {"sizes": []}, "no sizes to try"),
        (abs, {"sizes": [{"Q": 1}]}, "no size named 'Q'"),
        (abs, {"inputs": {"Q": 1}}, "no argument named 'Q'"),
    ],
    ids=range(7),
)
def test_misuse(reference, options, message):
    with pytest.raises(tir.ValidationError, match=message):
        validate(tir.parse(INCREMENT), reference, **options)


@pytest.mark.parametrize(
    "target, with_clang", [("c", False), ("cuda:sm_80", False), ("cuda:sm_80", True)]
)
def test_sanitizers_see_what_changes_no_result(target, with_clang, monkeypatch):
    if with_clang:
        monkeypatch.setenv("CC", "clang")
        monkeypatch.setenv("CXX", "clang++")
        try:
            validate(tir.parse(INCREMENT), lambda a: a + 1, sizes={"N": 1}, sanitize=True)
        except tir.BuildError:
            pytest.skip("Clang or its sanitizers are not installed")
    text = "def f(A: i32[2], B: i32[2]):\n for i in range(2):\n  B[i] = A[i]"
    shifts = "{ volatile int by = 40; ($B)[0] = ($A)[0], ($B)[1] = ($A)[1], by = 1 << by; }"
    sch = Schedule(tir.parse(text))
    sch.tensorize(
        sch.get_loops("B")[0],
        tir.define_intrinsic("shifts_too_far", sch.program, shifts, target=target),
    )
    if "the card" in validate(sch.program, tir.parse(text), target).target:
        pytest.skip("a card has no sanitizers")
    validate(tir.parse(text), tir.parse(text), target, sanitize=True)
    with pytest.raises(tir.ValidationError, match="shift exponent 40"):
        validate(sch.program, tir.parse(text), target, sanitize=True)


def test_integers_are_given_no_tolerance():
    with pytest.raises(tir.ValidationError, match=r"are wrong; they must match exactly\)"):
        validate(tir.einsum("i->i", tir.i32[4]), lambda a: a + 1)


def test_a_reference_that_raises_is_told_what_it_was_given():
    with pytest.raises(
        ValueError, match=r"(?s)zero-size.*reference with A of shape \(0,\).*list the `sizes`"
    ):
        validate(
            tir.parse("def f(A: f32[N], S: f32[()]):\n S[()] = tir.min(A[k] for k in range(N))"),
            lambda a: a.min(),
        )
