"""Every operator and cast, in the interpreter, in scalar C and in vectors, against NumPy on awkward
values.
"""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from plain_python import TYPES, namespace

import tir
from tir.codegen import build
from tir.schedule import Schedule

INTEGERS = [name for name in TYPES if name[0] in "iu"]
FLOATS = ["f16", "bf16", "f32", "f64"]
COMPARISONS = [
    "a < b",
    "a <= b",
    "a == b",
    "a != b",
    "a > 1",
    "tir.maximum(a, b)",
    "tir.minimum(a, b)",
]
ON_NUMBERS = [
    "a + b",
    "a - b",
    "a * b",
    "a / b",
    "a // b",
    "a % b",
    "-a",
    "abs(a)",
    "a ** 2",
    "a * 3 + 1",
    *COMPARISONS,
]
ON_INTEGERS = [
    "a & b",
    "a | b",
    "a ^ b",
    "~a",
    "a << b",
    "a >> b",
    "a << 3",
    "a >> 3",
    "a // 4",
    "a % 3",
    "a ** 3",
    "a * 0.5",
]
ON_INTEGERS += ["tir.popcount(a)", "tir.popcount(a ^ b) * 40"]
ON_INTEGERS += ["(a + b) // 2", "(a * b) >> 1", "a + b < a", "a < 300", "a > -1", "-a // 2"]
UNARY_MATH = """
    exp exp2 expm1 log log2 log10 log1p sigmoid erf sqrt rsqrt
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
""".split()
MATH = [*(f"tir.{name}(a)" for name in UNARY_MATH), "tir.atan2(a, b)", "1 / tir.copysign(a, b)"]


def awkward(name):
    dtype = TYPES[name]
    if name in FLOATS:
        info = ml_dtypes.finfo(dtype)
        return np.array(
            [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 0.1, 7, -30, 100, info.max, np.inf, -np.inf, np.nan]
        ).astype(dtype)
    if name == "boolean":
        return np.array([False, True, True])
    info = np.iinfo(dtype)
    return np.array(
        [
            one
            for one in (0, 1, 2, 7, 33, 64, 100, -1, -2, -7, info.min, info.max)
            if one >= info.min
        ],
        dtype,
    )


def pairs(first, second):
    return (
        np.ascontiguousarray(side).ravel() for side in np.meshgrid(awkward(first), awkward(second))
    )


def name_of(array):
    return next(name for name, dtype in TYPES.items() if array.dtype == dtype)


def check(expressions, a, b, ulps=0, expected=None):
    """One program stores each expression, widened so that a missing rounding or wrap shows."""
    with np.errstate(all="ignore"):
        wanted = expected or [np.asarray(eval(one, namespace(a=a, b=b))) for one in expressions]
    wide = ["f64" if name_of(one) in FLOATS else "i64" for one in wanted]
    text = (
        f"def f(A: {name_of(a)}[N], B: {name_of(b)}[N],"
        f" {', '.join(f'R{at}: {of}[N]' for at, of in enumerate(wide))}):\n"
    )
    text += "    for i in range(N):\n        a = A[i]\n        b = B[i]\n"
    text += "".join(f"        R{at}[i] = {one}\n" for at, one in enumerate(expressions))
    sch = Schedule(program := tir.parse(text))
    assert tir.parse(str(program)) == program
    sch.vectorize(sch.get_loops("R0")[0])
    for way, run in (
        ("interpreted", functools.partial(tir.interpret, program)),
        ("C", build(program)),
        ("vectors", build(sch.program)),
    ):
        results = run(a, b)
        for one, got, want in zip(
            expressions, results if len(wanted) > 1 else [results], wanted, strict=True
        ):
            if ulps:
                info = ml_dtypes.finfo(want.dtype)
                np.testing.assert_allclose(
                    got,
                    want.astype(float),
                    ulps * float(info.eps),
                    float(info.tiny),
                    err_msg=f"{one}, {way}",
                )
            else:
                np.testing.assert_array_equal(got, want.astype(got.dtype), f"{one}, {way}")


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap_and_round_down(name):
    check(ON_NUMBERS + ON_INTEGERS, *pairs(name, name))


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_after_each_step(name):
    exact = [one for one in ON_NUMBERS if one != "a * 3 + 1"]  # that one may be fused
    check(
        [*exact, "(a + b) - b", "a * 0", "1 / -a", "tir.floor(a)", "tir.ceil(a)", "tir.round(a)"],
        *pairs(name, name),
    )


@pytest.mark.parametrize("name", FLOATS)
def test_math(name):
    check(MATH, *pairs(name, name), ulps=1 if "16" in name else 4)


@pytest.mark.parametrize("names", ["i8 u8", "u16 i16", "boolean i32"])
def test_a_function_of_integers_works_in_the_narrowest_float(names):
    functions = ["tir.atan2(a, b)", "tir.copysign(b, -1)", "tir.copysign(a, -1.0)", "tir.log1p(b)"]
    a, b = pairs(*names.split())
    check(functions, a, b, ulps=4)
    operands = {"a": getattr(tir, name_of(a))(1), "b": getattr(tir, name_of(b))(1), "tir": tir}
    for one in functions:
        assert eval(one, operands).dtype.dtype == eval(one, namespace(a=a[1], b=b[1])).dtype


def test_booleans():
    check(
        [
            "a + b",
            "a * b",
            "a & b",
            "a | b",
            "a ^ b",
            "~a",
            "a + 1",
            "a * 0.5",
            "a / b",
            "tir.popcount(a)",
            *COMPARISONS,
        ],
        *pairs("boolean", "boolean"),
    )


@pytest.mark.parametrize(
    "names", ["i8 u8", "i64 u64", "i32 u32", "i16 f16", "i32 f32", "boolean i8", "f16 f64"]
)
def test_promotion_follows_numpy(names):
    check(["a + b", "a * b", "a // b", *COMPARISONS], *pairs(*names.split()))


@pytest.mark.parametrize("name", ["boolean", "i8", "u16", "i32", "u64", *FLOATS])
def test_casts_follow_astype(name):
    a = (
        np.array([0, 1, 0.75, 2.5, 99.9, 127]).astype(TYPES[name])
        if name in FLOATS
        else awkward(name)
    )
    check([f"{to}(a)" for to in TYPES], a, a)


def test_a_float_that_no_integer_holds_becomes_the_least():
    a = np.array([np.nan, np.inf, -np.inf, 1e30, -2.75, 3 * 2.0**62], np.float32)
    least = -(2**63)
    as_i32 = np.array([-(2**31)] * 4 + [-2, -(2**31)])
    as_i64 = np.array([least] * 4 + [-2, least])
    as_u64 = np.array([least] * 4 + [-2, -(2**62)])  # its bits, as an i64
    casts = [f"{to}({operand})" for operand in "ab" for to in ("i32", "i64", "u64")]
    check(casts, a, a.astype(np.float64), expected=[as_i32, as_i64, as_u64] * 2)


def test_a_power_of_one_half_is_no_square_root():
    a = np.array([-np.inf, -0.0, 4], np.float32)
    check(
        ["a ** 0.5", "1 / a ** 0.5"],
        a,
        a,
        expected=[np.float32([np.inf, 0, 2]), np.float32([0, np.inf, 0.5])],
    )


def test_a_negative_power_of_an_integer_rounds_towards_zero():
    a, b = np.array([[2, 1, -1, -1, 0, 3], [-1, -5, -3, -2, -1, 4]], np.int32)
    check(["a ** b"], a, b, expected=[np.array([0, 1, -1, 1, 0, 81])])


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_half_widens_and_every_tie_narrows(name):
    halves = np.arange(2**16, dtype=np.uint16).view(TYPES[name])
    with np.errstate(all="ignore"):
        ties = (halves.astype(float) / 2 + np.roll(halves, 1).astype(float) / 2).astype(np.float32)
        near = np.concatenate(
            [ties, *(np.nextafter(ties, np.float32(way)) for way in (np.inf, -np.inf))]
        )
        check(["a", f"{name}(b)"], np.tile(halves, 3), near)


def test_f64_narrows_to_f16_in_one_rounding():
    a = np.array(
        [1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 65519.999999, 2.0**-25 + 2.0**-70]
    )
    check(["f16(a)", "f16(-a)"], a, a)


@pytest.mark.parametrize(
    ("name", "least", "most"), [("f32", -87.3, 88.72), ("f64", -708.3, 709.78)]
)
def test_vector_exp_is_within_4_ulp(name, least, most):
    sch = Schedule(
        tir.parse(
            f"def f(A: {name}[N], B: {name}[N]):\n for i in range(N):\n  B[i] = tir.exp(A[i])"
        )
    )
    sch.vectorize(sch.get_loops("B")[0])
    kernel = build(sch.program)
    x = np.concatenate([np.linspace(least, most, 200_001), np.linspace(-1, 1, 50_001)]).astype(
        TYPES[name]
    )
    want = np.exp(x.astype(np.longdouble))
    assert np.max(np.abs(kernel(x) - want) / np.spacing(want.astype(x.dtype))) <= 4
    ends = np.array([-np.inf, -1e30, 0, most + 0.1, 1e30, np.inf, np.nan], x.dtype)
    np.testing.assert_array_equal(kernel(ends), [0, 0, 1, np.inf, np.inf, np.inf, np.nan])


def test_bf16_ranks_as_f16_does():
    for (first, second), common in zip(
        itertools.product(["bf16"], ["f16", "i8", "i32"]), ["f32", "bf16", "f64"], strict=True
    ):
        program = tir.parse(f"def f(a: {first}, b: {second}, R: f64[()]):\n R[()] = a / b")
        assert build(program)(1, 3) == float(TYPES[common](1 / 3))
