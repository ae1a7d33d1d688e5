"""auto_schedule for CUDA. tests/codegen/cuda/test_tensor_cores.py has its 16-bit contractions."""

import numpy as np
import pytest
from on_cuda import (
    AMPERE,
    HOPPER,
    assert_all_in_registers,
    assert_multiplies,
    check_cuda,
    matmul_text,
    runnable,
    threads_of,
)
from programs import SOFTMAX

import tir
from tir.codegen import build, profile, validate
from tir.schedule import auto_schedule

SIZES = [{"M": 3, "N": 261}, {"M": 37, "N": 40}, {"M": 0, "N": 2}, {"M": 2, "N": 1}]
PARALLEL = {
    "softmax": SOFTMAX,
    "layer norm": """
def f(A: f32[M, N], G: f32[N], B: f32[M, N]):
    for i in range(M):
        mean = tir.sum(A[i, k] for k in range(N)) / N
        scale = tir.rsqrt(tir.sum((A[i, k] - mean) ** 2 for k in range(N)) / N + 1)
        for j in range(N):
            B[i, j] = (A[i, j] - mean) * scale * G[j]""",
    "transpose": (
        "def f(A: f16[M, N], B: f16[N, M]):\n for i, j in tir.grid(M, N):\n  B[j, i] = A[i, j]"
    ),
    "elementwise": (
        "def f(A: bf16[M, N], G: bf16[N], s: f32):\n for i, j in tir.grid(M, N):\n  A[i, j] = A[i,"
        " j] * s + G[j]"
    ),
    "whole sum": (
        "def f(A: f32[M, N], S: f32[()]):\n S[()] = tir.sum(A[i, j] for i in range(M) for j in"
        " range(N))"
    ),
    "dot": (
        "def f(A: f32[M, N], X: f32[N], S: f32[()]):\n S[()] = tir.sum(X[j] * X[j] for j in"
        " range(N))"
    ),
    "columns": (
        "def f(A: f32[M, N], S: f32[N]):\n for j in range(N):\n  S[j] = tir.max(A[i, j] for i in"
        " range(M))"
    ),
    "columns, added": (
        "def f(A: f32[M, N], S: f32[N]):\n for i, j in tir.grid(M, N):\n  S[j] += A[i, j]"
    ),
    "matrix-vector": """
def f(A: f16[M, N], X: f16[N], B: f16[M]):
    for i in range(M):
        B[i] = tir.sum(f32(A[i, k]) * f32(X[k]) for k in range(N))""",
    "argmax": (
        "def f(A: f32[M, N], B: i32[M]):\n for i in range(M):\n  B[i] = tir.argmax(A[i, k] for k in"
        " range(N))"
    ),
    "stencil": """
def f(A: f32[M + 2, N + 2], B: f32[M, N]):
    for y, x in tir.grid(M, N):
        B[y, x] = tir.sum(A[y + r, x + s] for r in range(3) for s in range(3))""",
    "convolution": """
def f(A: f16[M, N + 2], W: f16[6, M, 3], B: f32[6, N]):
    for o, x in tir.grid(6, N):
        B[o, x] = tir.sum(
            f32(A[c, x + r]) * f32(W[o, c, r]) for c in range(M) for r in range(3)
        )""",
    "row scan": (
        "def f(A: f32[M, N]):\n for i in range(M):\n  for j in range(1, N):\n   A[i, j] = A[i, j -"
        " 1] + A[i, j]"
    ),
    "time steps": (
        "def f(U: f32[M + 1, N + 1]):\n for t, x in tir.grid(M, N):\n  U[t + 1, x] = U[t, x +"
        " 1] - 1"
    ),
    "triangle": (
        "def f(A: f32[N, N]):\n for i in range(N):\n  for j in range(i):\n   A[i, j] = A[j, i]"
    ),
    "gather": (
        "def f(A: f32[10, N], At: i32[M], B: f32[M, N]):\n for i, j in tir.grid(M, N):\n  B[i, j] ="
        " A[abs(At[i]), j]"
    ),
    "gram": """
def f(A: f32[M, N], B: f32[M, M]):
    for i, j in tir.grid(M, M):
        B[i, j] = tir.sum(A[i, k] * A[j, k] for k in range(N))""",
    "one term": (
        "def f(A: f32[M, 1], S: f32[M]):\n for i in range(M):\n  S[i] = tir.sum(A[i, k] for k in"
        " range(1))"
    ),
    "ragged": """
def f(A: f32[M, 300], Count: u8[M], B: f32[M]):
    for i in range(M):
        B[i] = tir.sum(A[i, k] for k in range(Count[i]))""",
    "histogram": (
        "def f(A: i32[M, N], H: i32[10]):\n for i, j in tir.grid(M, N):\n  H[abs(A[i, j])] += 1"
    ),
    "wavefront": (
        "def f(A: i32[M + 1, N + 1]):\n for i, j in tir.grid(M, N):\n  A[i + 1, j + 1] = A[i, j +"
        " 1] + A[i + 1, j]"
    ),
}
SERIAL = {
    "carried scalar": """
def f(A: f32[M, N], B: f32[M, N]):
    for i in range(1, M):
        top = tir.max(B[i - 1, k] for k in range(N))
        for j in range(N):
            B[i, j] = A[i, j] + top""",
    "data bound": (
        "def f(C: u8[1], A: f32[256, N]):\n for t in range(C[0]):\n  for j in range(N):\n   A[0, j]"
        " += A[t, j]"
    ),
}


@pytest.mark.parametrize("name", PARALLEL)
def test_every_kernel_has_threads(name):
    kernel = check_cuda(auto_schedule(tir.parse(PARALLEL[name]), AMPERE), PARALLEL[name], SIZES)
    assert min(threads_of(kernel)) >= 32


@pytest.mark.parametrize(
    "name", ["softmax", "transpose", "elementwise", "whole sum", "convolution"]
)
def test_fixed_sizes(name):
    sch = auto_schedule(tir.parse(PARALLEL[name]).specialize(M=19, N=136), HOPPER)
    kernel = check_cuda(sch, PARALLEL[name], [{"M": 19, "N": 136}], HOPPER)
    assert min(threads_of(kernel)) >= 32 and len(kernel.module.kernels) == 1 + (name == "whole sum")


FEW_RESULTS = {
    "three rows times a matrix": (
        matmul_text("f16").replace("range(K))", "range(K)) + 1"),
        {"M": 3, "N": 72, "K": 601},
        2,
    ),
    "columns, through a scalar": (
        "def f(A: f32[M, N], S: f32[N]):\n for j in range(N):\n  s = f32(0)\n  for i in range(M):\n"
        "   s += A[i, j]\n  S[j] = s / 2",
        {"M": 600, "N": 40},
        6,
    ),
    "long rows": (PARALLEL["matrix-vector"], {"M": 2, "N": 33001}, 16),
    "histogram": (PARALLEL["histogram"], {"M": 100, "N": 130}, 4),
    "rows by segment": (
        "def f(At: u8[M], A: i32[M, N], H: i32[4, N]):\n for i, j in tir.grid(M, N):\n"
        "  H[At[i] % 4, j] += A[i, j]",
        {"M": 300, "N": 40},
        6,
    ),
}


@pytest.mark.parametrize("name", FEW_RESULTS)
def test_blocks_share_the_terms_of_few_results(name):
    text, sizes, blocks = FEW_RESULTS[name]
    program, rng = tir.parse(text).specialize(**sizes), np.random.default_rng(0)
    got = [
        rng.integers(0, 2 if "rows" in name else 10, one.shape).astype(one.dtype.dtype)
        for one in program.params
    ]
    want = [array.copy() for array in got]
    build(program)(*want)
    *_, parts, _ = profile(auto_schedule(program, AMPERE).program, AMPERE, *got)
    np.testing.assert_array_equal(got[-1], want[-1])
    assert parts.blocks >= blocks and parts.load_efficiency > 0.55 and not parts.global_atomics


def test_a_wavefront_of_several_tiles():
    text, sizes = PARALLEL["wavefront"], {"M": 70, "N": 131}
    sch = auto_schedule(tir.parse(text).specialize(**sizes), AMPERE)
    assert "blockIdx.x" in check_cuda(sch, text, [sizes]).source


@pytest.mark.parametrize("name", SERIAL)
def test_what_no_rule_fits_still_runs(name):
    check_cuda(auto_schedule(tir.parse(SERIAL[name]), AMPERE), SERIAL[name], SIZES)


@pytest.mark.parametrize(
    ("dtype", "order", "result", "shape"),
    [
        ("f32", "nn", "f32", (100, 72, 36)),
        ("f32", "tt", "f32", (33, 17, 35)),
        ("i16", "nt", "i32", (40, 50, 32)),
        ("f64", "tn", "f64", (18, 30, 5)),
    ],
)
def test_register_tiles(dtype, order, result, shape):
    program = tir.parse(matmul_text(dtype, order, result)).specialize(
        **dict(zip("MNK", shape, strict=True))
    )
    kernel = runnable(auto_schedule(program, AMPERE).program)
    assert threads_of(kernel) == [64] and "tir_shared" in kernel.source
    assert_multiplies(kernel, dtype, order, *shape)


def test_the_largest_register_tile():
    kernel = runnable(auto_schedule(tir.parse(matmul_text("f32")), AMPERE).program)
    assert_all_in_registers(kernel)
    for shape in ((130, 131, 35), (2, 2, 0)):
        assert_multiplies(kernel, "f32", "nn", *shape)


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_a_zero_filled_copy_runs_past_an_extent_of_one(target):
    program = tir.parse(matmul_text("f16", "tn")).specialize(M=64, N=64, K=1)
    assert_multiplies(
        runnable(auto_schedule(program, target).program, target), "f16", "tn", 64, 64, 1
    )


def test_rows_are_aligned_whatever_the_extents_outside_them():
    batch, rows = tir.sizes("B", "M")
    program = tir.einsum("bik,bkj->bij", tir.f16[batch, rows, 64], tir.f16[batch, 64, 64])
    validate(auto_schedule(program, AMPERE).program, program, AMPERE, [{"B": 2, "M": 5}])
