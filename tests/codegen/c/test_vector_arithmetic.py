"""Divisions by constants, conversions, extremes and indices as data, in vectors."""

import itertools
import random

import numpy as np
import pytest
from plain_python import TYPES
from random_strides import widened_arithmetic

import tir
from tir.codegen import as_target, build, validate

INTEGERS = ["i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"]
COUNT = 256


def rows_of(values, source, target):
    """A program with a vectorized loop for each value, which fills a row of B."""
    head = (
        f"def f(A: {source}[{COUNT}], C: {source}[{COUNT}], B: {target}[{len(values)}, {COUNT}]):"
    )
    loops = [
        f" for i in tir.vectorized({COUNT}):\n  B[{at}, i] = {value}"
        for at, value in enumerate(values)
    ]
    return tir.parse("\n".join([head, *loops]))


def whole_range(dtype):
    """Inputs with both ends of the type, the numbers around 0, and all magnitudes."""
    limits = np.iinfo(TYPES[dtype])

    def draw(rng, shape, sizes):
        values = rng.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)
        values[:4] = limits.min, limits.min + 1, limits.max - 1, limits.max
        values[4:34] = np.arange(-15, 15).astype(limits.dtype)
        return rng.permutation(values)

    return {"A": draw, "C": draw}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_division_rounds_down(machine, dtype):
    limits = np.iinfo(TYPES[dtype])
    divisors = [0, 1, 3, 7, 8, 100, limits.max]
    if limits.min:
        divisors += [-1, -4, -7, limits.min]
    values = [f"A[i] {symbol} {divisor}" for divisor in divisors for symbol in ("//", "%")]
    program = rows_of([*values, "tir.minimum(A[i], C[i])", "tir.maximum(A[i], C[i])"], dtype, dtype)
    validate(program, program, machine, inputs=whole_range(dtype))


@pytest.mark.parametrize("source", ["u8", "i8", "i32"])
def test_a_function_of_four_bits_is_looked_up(machine, source):
    bits = ["A[i] & 15", "A[i] >> 4", "A[i] >> 3 & 15", "A[i] & 15 ^ 8", "A[i] & 31"]
    program = rows_of([f"(f32({one}) - 8) * 0.3 * f32(C[i])" for one in bits], source, "f32")
    validate(program, program, machine, inputs=whole_range(source))
    looked_up = build(program, machine).source.count("tir_look_up")
    assert looked_up == (as_target(machine).vector_bytes == 64) * (4 if source == "u8" else 3)


def test_a_byte_is_widened_before_its_bits_are_taken():
    program = rows_of(["f32(A[i] >> 4) + f32(A[i] & 15)"], "u8", "f32")
    validate(program, program, inputs=whole_range("u8"))
    assert "u8x8_splat" not in build(program, "c:x86-64-v3").source


def test_a_remainder_takes_no_lane_by_itself():
    program = rows_of(["(A[i] * (2 * i32(i) + 31) + 7) % 1009", "i % 3"], "i32", "i32")
    source = build(program).source
    assert "lane <" not in source
    assert "i64x" not in source


@pytest.mark.parametrize("source", INTEGERS)
def test_conversions(machine, source):
    values = [f"{via}(A[i])" for via in [*INTEGERS, "f32"] if via != source]
    values += [f"{via}(C[i]) if A[i] < C[i] else {via}(1)" for via in ("i8", "i32")]
    program = rows_of(values, source, "f64")
    validate(program, program, machine, inputs=whole_range(source))


@pytest.mark.parametrize(("source", "target"), [("u8", "u8"), ("i32", "u8"), ("i8", "i32")])
def test_pixels(machine, source, target):
    values = [
        "u8((u16(A[i]) + u16(C[i]) * 2 + 2) >> 2)",
        "abs(i32(A[i]) - i32(C[i]))",
        "i32(A[i]) + (0 if A[i] == C[i] else 1)",
    ]
    program = rows_of(values, source, target)
    validate(program, program, machine, inputs=whole_range(source))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_nan_goes_through_extremes(machine, dtype):
    program = rows_of(["tir.minimum(A[i], C[i])", "tir.maximum(A[i], C[i])"], dtype, dtype)
    pairs = np.array(list(itertools.product([np.nan, -np.inf, 1, 2], repeat=2)), TYPES[dtype])
    first, second = (np.resize(column, COUNT) for column in pairs.T)
    validate(program, program, machine, inputs={"A": first, "C": second})


@pytest.mark.parametrize("target", ["u8", "i16", "i32", "f32"])
def test_indices_as_data(machine, target):
    values = [
        "i",
        "(i - 100) // 7",
        "(100 - i) % 9",
        "(i * 2**25) // 3",
        "i * i * 70001",
        "tir.minimum(i * 5, 300) >> 1",
        "(i << 30) ^ i",
        "i * 2**40 + 1 if i * 2**24 > 2**31 else -i",
    ]
    program = rows_of([f"{target}({value})" for value in values], "i32", target)
    validate(program, program, machine)


@pytest.mark.parametrize(("factor", "lanes"), [(150, 16), (200, 8)])
def test_bytes_get_more_lanes_only_if_their_sum_fits(factor, lanes):
    program = rows_of([f"u8((77 * i32(A[i]) + {factor} * i32(C[i])) >> 8)"], "u8", "u8")
    validate(program, program, inputs=whole_range("u8"))
    assert f"u8x{lanes}_store" in build(program, "c:x86-64-v3").source


@pytest.mark.parametrize("source", ["u8", "i8", "u16", "i16"])
def test_widened_arithmetic(source):
    rng = random.Random(source)
    values = [f"i16({widened_arithmetic(rng, ['A[i]', 'C[i]'], 2)})" for _ in range(30)]
    program = rows_of(values, source, "i16")
    validate(program, program, inputs=whole_range(source))


def test_a_subtracted_product_is_negated_in_the_multiply_add(machine):
    program = rows_of(["A[i] - C[0] * C[i]"], "f32", "f32")
    validate(program, program, machine)
    assert "f32x8_fnma(f32x8_splat(C[0])" in build(program, "c:x86-64-v3").source


@pytest.mark.parametrize("source", ["u8", "i8", "u16", "i16"])
def test_bits_of_narrow_integers_beside_wide_lanes(machine, source):
    parts = ["A[i] >> 3", "A[i] >> 100", "(A[i] ^ C[i]) & 77", "A[i] >> 1 | C[i]", "A[i] << 3"]
    parts += ["A[i] * C[i]", "(A[i] >> 2) + C[i]"]
    program = rows_of([f"f32({one})" for one in parts], source, "f32")
    validate(program, program, machine, inputs=whole_range(source))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_constant_limit_keeps_nan_and_the_sign_of_zero(machine, dtype):
    limits = ["0.0", "-0.0", "6.0", "-tir.inf", "tir.inf - tir.inf"]
    values = [f"tir.{name}(A[i], {one})" for name in ("maximum", "minimum") for one in limits]
    program = rows_of(values, dtype, dtype)
    a = np.resize(np.array([0.0, -0.0, np.nan, 6, -7, 7, np.inf, -np.inf, 1], TYPES[dtype]), COUNT)
    in_scalars = tir.parse(str(program).replace("tir.vectorized", "range"))
    got, want = build(program, machine)(a, a), build(in_scalars)(a, a)
    np.testing.assert_array_equal(got, tir.interpret(program, a, a))
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_a_border_that_all_lanes_share_takes_no_masked_gather(machine):
    program = tir.parse("""
def f(A: f32[16, 5], B: f32[7, 16]):
    for i in range(7):
        for j in tir.vectorized(16):
            B[i, j] = (abs(A[j, i - 1]) if 1 <= i < 6 else A[j, 0]) + A[j, 0]
""")
    validate(program, program, machine)
    assert "_gather(" not in build(program, machine).source
