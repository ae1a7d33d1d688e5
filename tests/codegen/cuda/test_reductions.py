"""Reductions across threads: trees, and atomic updates."""

import numpy as np
import pytest
from on_cuda import bind, check_cuda, runnable
from plain_python import refused, schedule

import tir
from tir.codegen import validate


def rows(reducer="sum", dtype="f32", result=None):
    return f"""
def f(A: {dtype}[M, N], S: {result or dtype}[M]):
    for i in range(M):
        S[i] = tir.{reducer}(A[i, k] for k in range(N))
"""


def spread(text, down, across, axes="yx", block="S"):
    sch = schedule(text)
    i, k = sch.get_loops(block)
    loops = (*sch.split(i, [None, down]), sch.split(k, [None, across])[1])
    bind(sch, loops, "blockIdx.x", *(f"threadIdx.{axis}" for axis in axes))
    return sch


@pytest.mark.parametrize(
    ("reducer", "dtype", "down", "across", "axes"),
    [
        ("sum", "f32", 1, 1024, "yx"),
        ("sum", "i8", 3, 48, "yx"),
        ("sum", "f64", 4, 8, "yx"),
        ("sum", "i64", 5, 26, "xy"),
        ("max", "f32", 3, 11, "yx"),
        ("min", "f16", 2, 96, "zx"),
        ("max", "bf16", 2, 32, "yx"),
        ("prod", "i32", 1, 33, "yx"),
        ("any", "boolean", 2, 64, "yx"),
    ],
)
def test_any_number_of_threads(reducer, dtype, down, across, axes):
    text = rows(reducer, dtype)
    sizes = [{"M": 7, "N": across * 2 + 3}, {"M": 5, "N": 2}, {"M": 2, "N": 0}]
    assert "tir_reduce<" in check_cuda(spread(text, down, across, axes), text, sizes).source


def test_nan_goes_through_a_tree():
    a = np.full((3, 70), -np.inf, np.float32)
    a[0, 69], a[1, 40] = np.nan, -3
    np.testing.assert_array_equal(
        runnable(spread(rows("max"), 1, 64).program)(a), np.float32([np.nan, -3, -np.inf])
    )


def test_two_thread_axes_update_one_element():
    text = (
        "def f(A: f32[6, 20], S: f32[()]):\n for i, k in tir.grid(6, 20):\n  if A[i, k] > 0:\n  "
        " S[()] += A[i, k]"
    )
    sch = schedule(text)
    bind(sch, sch.get_loops("S"), "threadIdx.y", "threadIdx.x")
    check_cuda(sch, text)


def test_blocks_need_rfactor():
    sch = schedule(
        text := "def f(A: f32[N], S: f32[()]):\n S[()] = tir.sum(A[k] for k in range(N))"
    )
    outer, inner = sch.split(sch.get_loops("S")[0], [None, 64])
    with refused(sch, "rfactor"):
        sch.bind(outer, "blockIdx.x")
    sch.rfactor(outer)
    bind(sch, (outer, inner), "blockIdx.x", "threadIdx.x")
    assert len(check_cuda(sch, text, [{"N": 200}, {"N": 0}]).module.kernels) > 1


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        ("f32", "tir_atomic("),
        ("u8", "tir_atomic("),
        ("i16", "tir_atomic("),
        ("f64", "tir_atomic_sum("),
        ("i64", "tir_atomic_sum("),
    ],
)
def test_a_histogram_is_atomic(dtype, call):
    text = (
        f"def f(At: i32[N], W: {dtype}[N], H: {dtype}[8]):\n for k in range(N):\n  H[At[k]] += W[k]"
    )
    sch = schedule(text)
    sch.bind(sch.split(sch.get_loops("H")[0], [None, 40])[1], "threadIdx.x")
    assert call in check_cuda(sch, text, [{"N": 100}], At=lambda at: at % 8).source


def test_atomic_bytes_end_inside_a_word():
    text = "def f(A: u8[14], H: u8[7]):\n for k in range(14):\n  H[k // 2] += A[k]"
    sch = schedule(text)
    sch.bind(sch.get_loops("H")[0], "threadIdx.x")
    validate(sch.program, tir.parse(text), "cuda:sm_80", emulate=True)


def test_diagonals_that_threads_share():
    text = (
        "def f(A: f32[9, 12], S: f32[20]):\n for i, k in tir.grid(9, 12):\n  S[i + k] ="
        " tir.maximum(S[i + k], A[i, k])"
    )
    sch = schedule(text)
    bind(sch, sch.get_loops("S"), "threadIdx.y", "threadIdx.x")
    check_cuda(sch, text)
