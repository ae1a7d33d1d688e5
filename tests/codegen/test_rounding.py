"""One stored value has one rounding, on every target and whatever flags an exported file gets."""

import ctypes
import platform
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plain_python import MATMUL, schedule

import tir
from tir import f32
from tir.codegen import build
from tir.schedule import Schedule, auto_schedule

COMPILERS = [
    pytest.param(
        name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"there is no {name}")
    )
    for name in ("gcc", "clang")
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="this reads x86's assembly")
COUNT = 37
A, B = np.random.default_rng(0).standard_normal((2, COUNT)).astype(np.float32)
MINUS_PRODUCT = -(
    A * B
)  # a fused multiply-add leaves the product's rounding error; an unfused one leaves 0

# In each, the product is stored or named before it meets the addition.
APART = """
def apart(A: f32[N], B: f32[N], C: f32[N], Y: f32[N], Z: f32[N], U: f32[N], V: f32[N]):
    for i in range(N):
        product = A[i] * B[i]
        Y[i] = product + C[i]
        Z[i] = A[i]
        Z[i] *= B[i]
        Z[i] += C[i]
        U[i] = C[i] - tir.rounded(-A[i] * B[i])
        V[i] = -(A[i] * B[i])
        V[i] = V[i] - C[i]
"""


def vectorized(text):
    sch = schedule(text)
    sch.vectorize(sch.get_loops("Y")[-1])
    return sch.program


@pytest.mark.parametrize("command", COMPILERS)
@pytest.mark.parametrize("make", [tir.parse, vectorized])
def test_nothing_is_fused_across_statements(monkeypatch, command, make):
    monkeypatch.setenv("CC", command)
    assert_array_equal(build(make(APART))(A, B, MINUS_PRODUCT), 0)


def test_nothing_is_fused_across_statements_on_cuda():
    kernel = build(auto_schedule(tir.parse(APART), "cuda").program, "cuda", emulate=True)
    assert "_fma" not in kernel.source
    assert_array_equal(kernel(A, B, MINUS_PRODUCT), 0)


@pytest.mark.parametrize("command", COMPILERS)
@pytest.mark.parametrize("make", [tir.parse, vectorized])
def test_an_export_asked_to_fuse_does_not(tmp_path, command, make):
    source = build(make(APART)).export(tmp_path).source
    machine = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    library = tmp_path / "apart.so"
    subprocess.run(
        [command, "-O3", machine, "-ffp-contract=fast", "-shared", "-fPIC", source, "-o", library],
        check=True,
    )
    results = np.ones((4, COUNT), np.float32)
    arrays = [ctypes.c_void_p(array.ctypes.data) for array in (A, B, MINUS_PRODUCT, *results)]
    assert (
        ctypes.CDLL(library).apart_run(*arrays, ctypes.c_int64(COUNT), None, ctypes.c_int64(0)) == 0
    )
    assert_array_equal(results, 0)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@pytest.mark.parametrize(
    ("text", "is_fused"), [(APART, False), (MATMUL, True)], ids=["apart", "matmul"]
)
def test_nvcc_fuses_just_what_the_source_does(tmp_path, text, is_fused):
    source = (
        build(auto_schedule(tir.parse(text), "cuda").program, "cuda", emulate=True)
        .export(tmp_path)
        .source
    )
    subprocess.run(
        ["nvcc", "-std=c++17", "--fmad=true", "-ptx", source, "-o", tmp_path / "kernel.ptx"],
        check=True,
    )
    ptx = (tmp_path / "kernel.ptx").read_text()
    assert ("fma.rn.f32" in ptx) == is_fused
    assert "mul.f32" not in ptx  # with no rounding mode, ptxas may fuse it


def test_a_named_product_of_scalars_is_rounded():
    text = "def f(a: f32, b: f32, C: f32[1], Y: f32[1]):\n product = a * b\n Y[0] = product + C[0]"
    assert_array_equal(build(tir.parse(text))(A[0], B[0], MINUS_PRODUCT[:1]), 0)


def test_all_uses_of_a_helpers_argument_are_the_same():
    def above_floor(score):
        return score - tir.maximum(score, -9)

    @tir.program
    def f(A: f32[COUNT], B: f32[COUNT], Y: f32[COUNT]):
        for i in range(COUNT):
            Y[i] = above_floor(A[i] * B[i])

    assert_array_equal(build(f)(A, B), 0)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda a, b: (product := a * b) - product, (A, B)),
        (lambda a, b: (product := a * b) - jax.numpy.maximum(product, -9), (A[0], B[0])),
        (
            lambda a, b: jax.lax.round(a * b) - 3,
            (np.float32([2.5]) / np.float32(7), np.float32([7])),
        ),
    ],
    ids=["twice in one operator", "of scalars", "twice in a formula"],
)
def test_all_uses_of_a_value_from_jax_are_the_same(function, args):
    assert_array_equal(build(tir.from_jax(function, *args))(*args), 0)


VALUES = [
    "A[i] * B[i] + C[i]",
    "C[i] - A[i] * B[i]",
    "A[i] * B[i] - A[i] * C[i]",
    "A[i] ** 2 + C[i]",
    "C[i] - B[i] ** 2",
    "scale * scale * 1.1 + C[i]",
    "(A[i] * B[i] if i < 34 else 0) + C[i]",
    "f32(i) * 0.1 + C[i]",
    "f32(f64(A[i]) * 0.1 - A[i] * 0.1)",
    "tir.exp(A[i]) + tir.tanh(B[i])",
    "tir.log(abs(A[i])) + tir.erf(B[i]) + tir.exp2(C[i])",
]


@pytest.mark.parametrize("command", COMPILERS)
def test_an_inlined_value_is_the_same_in_vectors_in_scalars_and_at_a_fixed_index(
    monkeypatch, command
):
    monkeypatch.setenv("CC", command)
    shape = f"f32[{len(VALUES)}, {COUNT}]"
    text = (
        f"def f(A: f32[{COUNT}], B: f32[{COUNT}], C: f32[{COUNT}], scale: f32, Y: {shape}, Z:"
        f" {shape}, W: {shape}):\n"
    )
    for row, value in enumerate(VALUES):
        text += f"""
    T{row} = tir.alloc(f32[{COUNT}])
    for i in range({COUNT}):
        T{row}[i] = {value}
    for i in range({COUNT}):
        with tir.block("vector{row}"):
            Y[{row}, i] = T{row}[i]
    for i in range({COUNT}):
        Z[{row}, i] = T{row}[i]
    for i in range({COUNT}):
        W[{row}, i] = T{row}[3] if i == 3 else T{row}[7] if i == 7 else T{row}[i]
"""
    sch = schedule(text)
    for row in range(len(VALUES)):
        sch.compute_inline(f"T{row}")
        sch.vectorize(sch.get_loops(f"vector{row}")[0])
    in_vectors, in_scalars, at_fixed = build(sch.program)(A, B, MINUS_PRODUCT, 1.7)
    assert_array_equal(in_vectors, in_scalars)
    assert_array_equal(in_vectors, at_fixed)


def test_a_strided_update_rounds_as_a_scalar_one_does():
    text = (
        "def f(A: f32[N], B: f32[N], Y: f32[N, 2]):\n for i in range(N):\n  Y[i, 0] += -(A[i] *"
        " B[i])"
    )
    results = np.stack([A * B] * 4, 1).reshape(COUNT, 2, 2).swapaxes(0, 1).copy()
    for program, result in zip((tir.parse(text), vectorized(text)), results, strict=True):
        build(program)(A, B, result)
    assert_array_equal(*results)


@pytest.mark.parametrize("target", ["c", "cuda"])
def test_the_greatest_of_scaled_scores_has_weight_one(target):
    text = """
def f(X: f32[6, 40], Y: f32[6, 40]):
    T = tir.alloc(f32[6, 40])
    for i, j in tir.grid(6, 40):
        T[i, j] = X[i, j] * 1.3e10
    for i in range(6):
        top = tir.max(T[i, k] for k in range(40))
        for j in range(40):
            Y[i, j] = tir.exp(T[i, j] - top)
"""
    sch = Schedule(tir.parse(text))
    sch.compute_inline("T")
    kernel = build(auto_schedule(sch.program, target).program, target, emulate=True)
    assert_array_equal(
        kernel(np.random.default_rng(0).standard_normal((6, 40), np.float32)).max(1), 1
    )


@on_x86
@pytest.mark.parametrize("command", COMPILERS)
@pytest.mark.parametrize(
    ("cpu", "register"), [("skylake-avx512", "zmm"), ("haswell", "ymm"), ("x86-64", None)]
)
def test_sums_of_products_and_polynomials_use_the_instruction_if_there_is_one(
    monkeypatch, tmp_path, command, cpu, register
):
    monkeypatch.setenv("CC", f"{command} -march={cpu}")
    text = """
def f(A: f32[256], B: f32[256], Y: f32[()]):
    Y[()] = tir.sum(tir.exp(A[i]) * B[i] for i in range(256))
"""
    exported = build(vectorized(text)).export(tmp_path)
    assembly = subprocess.check_output(
        [command, *exported.flags, "-S", exported.source, "-o", "-"], text=True
    )
    assert "fmaf" not in assembly and not re.search(r"vfn?m(add|sub)\d+ss", assembly)
    if register:
        assert re.search(rf"vfn?m(add|sub)\d+ps.*{register}", assembly) and "vmulps" not in assembly
