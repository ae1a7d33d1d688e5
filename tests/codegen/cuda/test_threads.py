"""Threads, barriers, launches, and what the emitter makes of names and scalars."""

import numpy as np
import pytest
from on_cuda import AMPERE, assert_unbuildable, bind, check_cuda, runnable, threads_of, without
from plain_python import TYPES, assert_runs_as, assert_same, random_array, refused, schedule

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

DOUBLE = "def f(A: f32[M, N], B: f32[M, N]):\n for i, j in tir.grid(M, N):\n  B[i, j] = A[i, j] * 2"
STEPS = (
    "def f(U: f32[5, N]):\n for t in range(4):\n  for x in range(1, N - 1):\n   U[t + 1, x] = U[t,"
    " x - 1] + U[t, x + 1]"
)


def test_all_six_axes():
    text = (
        "def f(A: i32[M, 3, 2, 3, 5, 7]):\n for a, b, c, d, e, g in tir.grid(M, 3, 2, 3, 5, 7):\n "
        " A[a, b, c, d, e, g] += a - g"
    )
    sch = schedule(text)
    bind(
        sch,
        sch.get_loops("A"),
        "blockIdx.y",
        "blockIdx.z",
        "blockIdx.x",
        "threadIdx.x",
        "threadIdx.z",
        "threadIdx.y",
    )
    assert threads_of(check_cuda(sch, text, [{"M": 2}, {"M": 0}])) == [105]


def test_a_nest_with_no_bound_loop_runs_on_one_thread():
    assert threads_of(check_cuda(schedule(STEPS), STEPS, [{"N": 9}])) == [1]


def test_steps_inside_a_block_get_a_barrier_that_they_need():
    sch = schedule(text := STEPS.replace("N", "100"))
    t, x = sch.get_loops("U")
    bind(sch, (sch.add_unit_loop(t), x), "blockIdx.x", "threadIdx.x")
    kernel = check_cuda(sch, text)
    assert kernel.source.count("__syncthreads") == 1
    with pytest.raises(AssertionError, match="Not equal"):
        assert_runs_as(without(kernel, "__syncthreads();"), text)


def test_steps_across_blocks_are_launches():
    sch = schedule(STEPS)
    bind(sch, sch.split(sch.get_loops("U")[1], [None, 16]), "blockIdx.x", "threadIdx.x")
    assert "__syncthreads" not in check_cuda(sch, STEPS, [{"N": 50}, {"N": 2}]).source


def test_a_barrier_in_a_loop_whose_range_differs_among_threads():
    text = """
def f(U: f32[6, 7, 41]):
    for y in range(6):
        for t in range(y):
            for x in range(40):
                U[y, t + 1, x] = U[y, t, x + 1] + 1
"""
    sch = schedule(text)
    bind(sch, sch.get_loops("U")[::2], "threadIdx.y", "threadIdx.x")
    assert "__syncthreads" in check_cuda(sch, text).source


def test_stages_with_different_threads_under_a_guard():
    text = """
def f(A: f32[M, 48], B: f32[M, 70], Count: i32[M]):
    S = tir.alloc(f32[M, 48])
    for b in range(M):
        if A[b, 0] > 0:
            for x in range(48):
                S[b, x] = A[b, x]
            for x in range(70):
                B[b, x] = S[b, (x + 33) % 48]
        Count[b] += 1
"""
    sch = schedule(text)
    bind(
        sch,
        (*sch.get_loops("S"), sch.get_loops("B")[1]),
        "blockIdx.x",
        "threadIdx.x",
        "threadIdx.x",
    )
    check_cuda(sch, text, [{"M": 7}])


def test_bind_refuses_a_race_and_an_unknown_axis():
    sch = schedule("def f(A: f32[33]):\n for i in range(32):\n  A[i] = A[i + 1] * 2")
    for axis, message in (
        ("blockIdx.x", r"would change the result.*A\["),
        ("threadIdx.x", "would change"),
        ("thread", "axis"),
    ):
        with refused(sch, message):
            sch.bind(sch.get_loops("A")[0], axis)


@pytest.mark.parametrize(
    ("rows", "columns", "axis", "message"),
    [
        ("33", "32", "y", "32 x 33 x 1 = 1056 threads; the limit is 1024"),
        ("65", "2", "z", "2 x 1 x 65 = 130 threads; the limit is 1024, and 64 along z"),
        ("M", "2", "y", "its extent M needs a constant bound"),
    ],
)
def test_too_many_threads(rows, columns, axis, message):
    sch = schedule(DOUBLE.replace("M", rows).replace("N", columns))
    bind(sch, sch.get_loops("B"), f"threadIdx.{axis}", "threadIdx.x")
    assert_unbuildable(sch, message)


@pytest.mark.parametrize("axis", ["y", "z"])
def test_a_grid_past_65535(axis):
    sch = schedule(DOUBLE)
    bind(sch, sch.get_loops("B"), f"blockIdx.{axis}", "blockIdx.x")
    a = np.arange(65540, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(runnable(sch.program)(a), a * 2)


@pytest.mark.parametrize(("rows", "is_wide"), [("2097151", False), ("2097153", True), ("M", True)])
def test_indices_have_64_bits_unless_32_are_enough(rows, is_wide):
    sch = schedule(DOUBLE.replace("M", rows).replace("N", "1024"))
    bind(sch, sch.get_loops("B"), "blockIdx.x", "threadIdx.x")
    source = build(sch.program, AMPERE).source
    assert ("B[(i64)i * 1024 + j]" in source or "const i64 i =" in source, "i64" in source) == (
        is_wide,
        is_wide,
    )


def test_an_element_past_2_to_the_31():
    sch = schedule(
        "def f(A: u8[2049, 1048576], B: u8[2049]):\n for i in range(2049):\n  B[i] = A[i, i + 5]"
    )
    bind(sch, sch.split(sch.get_loops("B")[0], [None, 64]), "blockIdx.x", "threadIdx.x")
    memory = np.zeros(2049 * 2**20 + 256, np.uint8)  # its pages are never touched
    a = memory[-memory.ctypes.data % 256 :][: 2049 * 2**20].reshape(2049, -1)
    a[2048, 2053] = 7
    assert runnable(sch.program)(a)[2046:].tolist() == [0, 0, 7]


def test_indices_and_bounds_from_data_are_checked():
    text = """
def f(Start: i32[M + 1], At: i32[N], X: f32[9], Y: f32[M]):
    for i in range(M):
        Y[i] = tir.sum(X[At[k]] for k in range(Start[i], Start[i + 1]))
"""
    sch = schedule(text)
    bind(sch, sch.split(sch.get_loops("Y")[0], [None, 32]), "blockIdx.x", "threadIdx.x")
    kernel = check_cuda(sch, text, [{"M": 3, "N": 8}], Start=[0, 3, 3, 8], At=lambda at: at % 9)
    for start, at, culprit in (
        ([0, 2], [1, 9], "X"),
        ([0, 2], [-1, 0], "X"),
        ([0, 2**31 - 1], [0, 0], "At"),
    ):
        with pytest.raises(tir.CallError, match=culprit):
            kernel(np.int32(start), np.int32(at), np.ones(9, np.float32))


NAMES = """
new this template threadIdx blockDim warpSize NULL TensorMap uint4 float4 dim3 size_t min max memcpy
atomicCAS expf printf CUDART_VERSION cudaSuccess offsetof va_arg va_list assert_ lane pair half
element std INFINITY errno NV_IS_DEVICE cudaStreamLegacy cudaEventDefault cudaArrayDefault CUDARTAPI
CUDA_IPC_HANDLE_SIZE cudaHostAllocDefault STD alloca é
""".split()


def test_names_that_cuda_has_taken():
    text = f"""
def kernel({", ".join(f"{name}: f32[gridDim]" for name in NAMES)}, private: f32):
    for blockIdx in range(gridDim):
        new[blockIdx] = tir.exp(private) + {" + ".join(f"{name}[blockIdx]" for name in NAMES)}
"""
    check_cuda(auto_schedule(tir.parse(text), AMPERE), text, [{"gridDim": 9}])


COMMON = (
    "a + b; a - b; a * b; a // b; a % b; a / b; -a; abs(a); tir.maximum(a, b); tir.minimum(a, b); a"
    " if a < b else b; a ** 2"
)
OF_INTEGERS = (
    "a & b; a | b; a ^ b; ~a; a << b; a >> b; a ** b; a == u64(b); f16(a); bf16(a); not a or b > 1"
)
OF_FLOATS = (
    "abs(a) ** b; a + tir.inf; -tir.inf; tir.inf - tir.inf; i32(a); u8(a); i64(a); u64(a); f16(a);"
    " bf16(a); "
    + "; ".join(
        f"tir.{name}(a)"
        for name in "exp exp2 log tanh erf sqrt rsqrt sin cos floor ceil round".split()
    )
)


@pytest.mark.parametrize("dtype", ["i8", "u16", "i32", "i64", "u64", "f16", "bf16", "f32", "f64"])
def test_operators(dtype):
    terms = f"{COMMON}; {OF_FLOATS if 'f' in dtype else OF_INTEGERS}".split("; ")
    lines = "".join(f"\n  Y[{at}, i] = {term}" for at, term in enumerate(terms))
    head = (
        f"def f(A: {dtype}[64], B: {dtype}[64], Y: {dtype}[{len(terms)}, 64]):\n for i in"
        " range(64):\n  a = A[i]\n  b = B[i]"
    )
    sch = schedule(head + lines)
    sch.bind(sch.get_loops("Y")[0], "threadIdx.x")
    a, b = random_array(np.random.default_rng(0), TYPES[dtype], (2, 64))
    a[:4] = (
        (np.inf, -np.inf, np.nan, 0)
        if "f" in dtype
        else (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max) * 2
    )
    tir.interpret(sch.program, a, b, want := np.zeros((len(terms), 64), a.dtype))
    for term, got, row in zip(terms, runnable(sch.program)(a, b), want, strict=True):
        assert_same(got, row, term)
