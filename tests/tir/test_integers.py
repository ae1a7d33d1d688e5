"""Literals, sizes and loop variables are Python's integers: exact, in the interpreter, in C, in
vectors and in CUDA.
"""

import functools

import numpy as np
import pytest
from on_cuda import bind, runnable
from plain_python import as_python, assert_runs_as, schedule

import tir
from tir.codegen import build
from tir.ir.arith import row_major
from tir.ir.expr import Var

K = 6364136223846793005
HASHES = [
    f"i * {K} % 64",
    f"i * {K} % 61",
    f"(i * {K} + 1442695040888963407) // 2**40 % 64",
    f"i * {K} >> 33 & 63",
    f"i * -{K} & 63",
    f"-(i * {K} % -61)",
    f"(i * {K} >> 62) % 64",
    f"(i * {K}) // {K - 2} % 64",
    f"(i * {10**50} - {7**70}) % 59",
    f"(i * {K} * {K} * {K} // 1000) % 59",
    f"((i * {K} & 2**64 - 1) * {K} & 2**64 - 1) >> 58",
    f"((i + 2**63) % 2**64 ^ i * {K} % 2**64) % 61",
    f"min(abs(i * {K}), 63)",
    f"max(i * -{K}, 0) % 64 + 2**70 - 2**70",
    f"(i * {K} if i % 2 else -(2**100) - i) % 61",
    f"5 if i * {K} > 3 * {K} else 7",
    "~(i << 70) % 61",
    "(i + 2**40) * (i + 2**40) * (i + 2**40) % 61",
    "(i - 3) ** 41 % 61",
    "3 ** (i * 9) % 61",
    "(1 << i * 20) % 61",
    "((i - 5) // 2**40 + 1) % 64",
]


def ways(text, vector_block, cuda=True):
    """The program run in each way that there is. Its blocks stand in one loop."""
    program = tir.parse(text)
    assert tir.parse(str(program)) == program
    yield functools.partial(tir.interpret, program)
    yield build(program)
    sch = schedule(text)
    sch.vectorize(sch.get_loops(vector_block)[0])
    yield build(sch.program)
    if cuda:
        sch = schedule(text)
        bind(sch, sch.split(sch.get_loops(vector_block)[0], [None, 8]), "blockIdx.x", "threadIdx.x")
        yield runnable(sch.program)


def one_loop(arguments, over, statements):
    return f"def f({arguments}):\n for i in range({over}):\n" + "".join(
        f"  {one}\n" for one in statements
    )


@pytest.mark.parametrize("extent", ["11", "N"])
def test_hashed_reads(extent):
    statements = [f"B[{at}, i] = A[{one}]" for at, one in enumerate(HASHES)]
    text = one_loop(f"A: i32[64], B: i32[{len(HASHES)}, {extent}]", extent, statements)
    for run in ways(text, "B"):
        assert_runs_as(run, text, [{"N": 11}], A=np.arange(64))


def test_a_hashed_write_stays_in_its_buffer():
    text = one_loop("B: f32[64]", 8, [f"B[i * {K} % 64] = i + 1"])
    for run in (functools.partial(tir.interpret, tir.parse(text)), build(tir.parse(text))):
        assert_runs_as(run, text)


def test_values_and_guards():
    floats = [
        f"i * {K}",
        f"i * {K} / 7",
        "2 ** (i * 30) - 1",
        "-(3 << i * 40)",
        f"tir.sqrt(float(i * {K}))",
        "bool(i * 2**64)",
    ]
    tests = [
        f"i * {K} < 2**64",
        f"i * {K} - N * {K} >= -{3 * K}",
        "i * 2**64 != 0",
        "U[i] < 2**64",
        "I[i] < 2**63",
        "I[i] > -(2**70)",
    ]
    statements = [f"F[{at}, i] = {one}" for at, one in enumerate(floats)]
    statements += [f"if {one}:\n   T[{at}, i] = 100" for at, one in enumerate(tests)]
    statements += [
        "R[0, i] = int(U[i]) % 1000",
        "R[1, i] = int(I[i]) * int(I[i]) >> 70",
        "R[2, i] = (int(I[i]) - 1) // 4",
    ]
    text = one_loop(
        "I: i64[N], U: u64[N], F: f64[6, N], T: i8[6, N], R: i64[3, N]", "N", statements
    )
    edges = {
        "I": [-(2**63), 2**63 - 1, -1, 0, 5, 2**62, -(2**62)],
        "U": np.array([2**64 - 1, 2**63, 0, 1, 2, 3, 4], np.uint64),
    }
    for run in ways(text, "F"):
        assert_runs_as(run, text, [{"N": 7}], **edges)


@pytest.mark.parametrize("size", [5, 2**21 + 9, 2**32 + 9, 2**41])
def test_sizes_that_take_an_index_past_64_bits(size):
    at = "(N - 1 - i)"
    values = [
        f"{at} * {at} * {at} % 61",
        f"{at} * {at} // 2**40",
        f"{at} ** 3 >> 64",
        f"{at} * 2654435761 % 1000",
        "N * N * N % 1000",
    ]
    text = one_loop(
        "E: u8[0, N], B: i64[5, 4]", 4, [f"B[{row}, i] = {one}" for row, one in enumerate(values)]
    )
    empty, want = np.empty((0, size), np.uint8), np.zeros((5, 4), np.int64)
    as_python(text, N=size)(empty, want)
    for run in ways(text, "B"):
        np.testing.assert_array_equal(run(empty), want)


@pytest.mark.parametrize(
    "place",
    ["int(I[i]) * 4", "int(I[i]) + int(I[i]) + int(I[i]) * 2", "int(I[i]) << 2", "int(I[i]) ** 2"],
)
def test_an_index_from_data_cannot_wrap_into_bounds(place):
    for run in ways(
        one_loop("A: f32[9], I: i64[3], B: f32[3]", 3, [f"B[i] = A[{place}]"]),
        "B",
        cuda=place.endswith("4"),
    ):
        table = np.arange(9, dtype=np.float32)
        assert run(table, np.array([0, 2, 0])).tolist() == [0, 4 if "**" in place else 8, 0]
        with pytest.raises(tir.CallError, match="an index of A is out of bounds"):
            run(table, np.array([0, 2**62, 0]))


@pytest.mark.parametrize(
    "loop",
    [
        f"range(i * {K} % 5)",
        f"range(min(i * {K}, 3))",
        f"range(i * {K}, 3)",
        f"range(-(i * {K} // {K}), i * 2**64 >> 64)",
        "range(min(int(I[i]) * int(I[i]), 4))",
        "range(I[i], min(int(I[i]) + 2, 2**63 - 1))",
    ],
)
def test_loop_bounds(loop):
    text = one_loop("I: i64[6], B: i64[6]", 6, [f"for k in {loop}:\n   B[i] += k % 7 + 1"])
    for run in (functools.partial(tir.interpret, tir.parse(text)), build(tir.parse(text))):
        assert_runs_as(run, text, I=[0, 1, 2**32, -(2**63), 2**63 - 1, 3])


def test_vectors_over_a_range_from_data():
    text = one_loop(
        "P: i64[3, 2], B: i64[3]", 3, ["for k in range(P[i, 0], P[i, 1]):\n   B[i] += k % 7"]
    )
    sch = schedule(text)
    sch.vectorize(sch.get_loops("B")[1])
    assert_runs_as(
        build(sch.program), text, P=[[2**63 - 12, 2**63 - 1], [2**63 - 1, -(2**63)], [-3, 18]]
    )


def test_a_loop_variable_has_64_bits():
    program = tir.parse(
        one_loop("B: i64[4]", 4, [f"for k in range(i * {K}, i * {K} + 2):\n   B[i] = k % 7"])
    )
    for run in (functools.partial(tir.interpret, program), build(program)):
        with pytest.raises(tir.CallError, match="more than 64"):
            run(np.zeros(4, np.int64))


def test_an_integer_past_128_bits_is_refused_when_it_occurs():
    text = one_loop("B: i64[N]", "N", ["B[i] = (1 << i) // (2**i - 1 | 1) + 1"])
    kernel = build(tir.parse(text))
    assert_runs_as(kernel, text, [{"N": 120}])
    with pytest.raises(tir.CallError, match="more than 128 bits"):
        kernel(np.zeros(130, np.int64))


def test_steps_that_double_between_kernels():
    text = (
        "def f(B: i32[L, 16]):\n for s in range(L):\n  for i in range(min(1 << s, 16)):\n   B[s,"
        " i] = s"
    )
    sch = schedule(text)
    sch.bind(sch.get_loops("B")[1], "blockIdx.x")
    kernel = runnable(sch.program)
    assert_runs_as(kernel, text, [{"L": 70}])
    with pytest.raises(tir.CallError, match="more than 128 bits"):
        kernel(np.zeros((130, 16), np.int32))


def test_what_a_kernel_assumes_of_its_sizes_is_checked():
    kernel = build(tir.parse(one_loop("E: u8[0, N], B: i64[2]", 2, ["B[i] = (N * 9 + i) // 16"])))
    assert kernel(np.empty((0, 2**59), np.uint8)).tolist() == [9 * 2**55] * 2
    with pytest.raises(tir.CallError, match="at these sizes, an integer .* is too large"):
        kernel(np.empty((0, 2**61), np.uint8))


def test_ordinary_indices_stay_in_64_bits():
    sch = schedule(
        "def f(A: f32[L, M, N]):\n for i, j, k in tir.grid(L, M, N):\n  A[i, j, k] = (i - j) ** 2 +"
        " i * N // 3"
    )
    sch.vectorize(sch.split(sch.fuse(*sch.get_loops("A")), [None, 16])[1])
    assert "tir_wide" not in build(sch.program).source.split("} else {")[0]


@pytest.mark.parametrize(
    "constant",
    [
        "(2**80 + 5) & 7",
        "2**80 >> 78",
        "(-1) ** 5001",
        "abs(-(2**70)) % 9",
        "2**70 + 1 > 2**70",
        "~(2**65) % 7",
        "u8(2**70 + 3)",
    ],
)
def test_constants_fold_exactly(constant):
    want = 3 if constant.startswith("u8") else eval(constant)
    assert tir.interpret(tir.parse(f"def f(B: i64[()]):\n B[()] = {constant}")) == want


def test_a_scalar_counts_the_launches_of_a_kernel_that_checks_indices():
    text = (
        "def f(At: u8[8], n: i64, B: i64[8]):\n for t in range(n):\n  for i in range(8):\n   B[i]"
        " += At[At[i]] + (n * t + 9) // 2"
    )
    sch = schedule(text.replace("At[At[i]]", "int(At[At[i]])"))
    sch.bind(sch.get_loops("B")[1], "threadIdx.x")
    assert_runs_as(runnable(sch.program), text, At=np.arange(8)[::-1], n=3)


def test_three_indices_that_unravel_one_are_joined_again():
    k = Var("k")
    assert row_major([k // 192, k // 64 % 3, k % 64], [5, 3, 64]) == k
    assert row_major([k // 128, k // 64 % 3, k % 64], [5, 3, 64]) != k


@pytest.mark.parametrize("loop", ["range(32)", "tir.unrolled(32)"])
@pytest.mark.parametrize(("bits", "wide"), [(8, "i32"), (16, "i32"), (32, "i64")])
def test_the_mean_of_a_signed_and_an_unsigned_number(bits, wide, loop):
    total = f"({wide}(i{bits}(A[i] + A[i])) + {wide}(A[i]) + 1)"
    text = f"""
def f(A: u{bits}[32], B: i{bits}[32], C: i{bits}[32]):
    for i in {loop}:
        B[i] = {total} >> 1
    for i in {loop}:
        C[i] = {total} // 2
"""
    a = (np.arange(32) * (2**bits // 17)).astype(f"uint{bits}")
    mean = ((a + a).astype(f"int{bits}").astype(np.int64) + a + 1) >> 1
    for got in build(tir.parse(text))(a):
        np.testing.assert_array_equal(got, mean.astype(got.dtype))
