"""The functions' words, the bit cast, and both on CUDA. test_operators.py has their values in C."""

import functools
import math

import numpy as np
import pytest
from on_cuda import check_cuda
from plain_python import TYPES, WORDS, schedule

import tir
from tir import f16, f32, i8, u8, u32
from tir.codegen import build
from tir.ir.operators import OPERATORS

FUNCTIONS = [row for row in OPERATORS.values() if row.precedence is None]


@pytest.mark.parametrize(
    ("floats", "integers"), [("f16", "i16"), ("bf16", "u16"), ("f32", "i32"), ("f64", "u64")]
)
def test_a_bit_cast_keeps_every_bit(floats, integers):
    sch = schedule(f"""
def f(A: {floats}[N], B: {integers}[N], X: {integers}[N], Y: {floats}[N], Z: {floats}[N]):
    for i in range(N):
        a = A[i] if i % 3 else A[N - 1 - i]
        X[i] = tir.bitcast(a, {integers})
        Y[N - 1 - i] = tir.bitcast(B[i], {floats})
        Z[i] = tir.bitcast(B[i], {floats}) * 2
""")
    program = sch.program
    assert tir.parse(str(program)) == program
    sch.vectorize(sch.get_loops("X")[0])
    # The upper 16 bits take every value, so signalling NaNs are among these.
    size = np.dtype(TYPES[integers]).itemsize
    b = np.repeat(np.arange(2**16, dtype=np.uint16), size // 2).view(TYPES[integers])
    a = b.view(TYPES[floats])
    for run in functools.partial(tir.interpret, program), build(program), build(sch.program):
        x, y, z = run(a, b)
        assert np.array_equal(x, np.where(np.arange(b.size) % 3, b, b[::-1]))
        assert np.array_equal(y.view(b.dtype), b[::-1])
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(z.astype(float), (a * a.dtype.type(2)).astype(float))


def test_a_constant_bit_cast_folds_unless_it_is_a_nan():
    assert tir.bitcast(f32(-0.0), u32) == u32(2**31)
    assert tir.bitcast(u8(255), i8) == i8(-1)
    assert tir.bitcast(tir.u16(0x3C00), f16) == f16(1)
    program = tir.parse("def f(R: f32[()]):\n R[()] = tir.bitcast(u32(0xFFC00123), f32)")
    assert tir.parse(str(program)) == program
    for result in tir.interpret(program), build(program)():
        assert result.view(np.uint32) == 0xFFC00123


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tir.bitcast(A[0], u16)", "types of one width, but f32 has 32 bits and u16 has 16"),
        ("tir.bitcast(1, f64)", "a Python number has no width"),
        ("tir.bitcast(A[0] > 0, u8)", "cannot take or give a boolean"),
        ("tir.bitcast(A[0])", "takes a number and a type"),
        ("tir.bitcast(f32, A[0])", "takes a number and a type"),
        ("tir.bitcast(B[0] if A[0] > 0 else -1, i8)", "u8 or int, depending on the path"),
        ("tir.popcount(A[0])", "popcount needs integers, not f32"),
        ("tir.atan2(A[0])", "atan2 takes 2 arguments, not 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse(f"def f(A: f32[1], B: u8[1], R: f64[()]):\n R[()] = {call}")


def test_words_do_not_take_names_from_buffers_and_variables():
    program = tir.parse("""
def tan(log2: f32[N], f32: u32[N], sigmoid: f32[N], tanf: i32[N]):
    for atan2 in range(N):
        bitcast = tir.tan(tir.log2(log2[atan2]))
        sigmoid[atan2] = tir.sigmoid(bitcast) + tir.bitcast(f32[atan2], tir.f32)
        tanf[atan2] = tir.popcount(atan2 - 2 if atan2 else f32[0])
""")
    assert tir.parse(str(program)) == program
    ones = np.ones(3, np.float32)
    for run in functools.partial(tir.interpret, program), build(program):
        sums, counts = run(ones, ones.view(np.uint32))
        assert (sums.tolist(), counts.tolist()) == ([1.5] * 3, [7, 1, 0])


def test_the_functions_of_numpy_and_math_stand_for_the_words():
    @tir.program
    def f(A: f32[1], B: u8[1]):
        A[0] = np.arcsinh(math.copysign(A[0], np.bitwise_count(B[0])))

    assert "tir.asinh(tir.copysign(A[0], tir.popcount(B[0])))" in str(f)


@pytest.mark.parametrize("row", FUNCTIONS, ids=lambda row: row.name)
def test_each_function_folds_as_plain_python_computes_it(row):
    value = 5 if row.family == "bitwise" else 0.75
    operands = [value, -2][: row.operands]
    with np.errstate(all="ignore"):
        want = getattr(WORDS, row.name)(*map(np.asarray, operands))
    np.testing.assert_allclose(getattr(tir, row.name)(*operands).value, want, 1e-15)


def test_every_function_on_cuda():
    calls = ["tir.popcount(tir.bitcast(X[i], i32))", "tir.bitcast(tir.bitcast(H[i], u16), bf16)"]
    for row in FUNCTIONS:
        if row.family == "math":
            for operand in "X[i]", "f64(X[i])":
                operands = [operand, "H[i]"][: row.operands]
                calls.append(f"tir.{row.name}({', '.join(operands)})")
    text = f"def f(X: f32[32], H: f16[32], R: f32[32, {len(calls)}]):\n for i in range(32):\n"
    text += "".join(f"  R[i, {at}] = {call}\n" for at, call in enumerate(calls))
    sch = schedule(text)
    sch.bind(sch.get_loops("R")[0], "threadIdx.x")
    check_cuda(sch, text)
