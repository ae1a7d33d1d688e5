"""Choices on data and clamped indices, which lowering rewrites for vectors."""

import pytest

import tir
from tir.codegen import build, validate


def loop_of(*lines, kind="tir.vectorized"):
    head = f"def f(A: i32[N], W: i32[N], B: i32[N]):\n for i in {kind}(N):"
    return tir.parse("\n  ".join([head, *lines]))


def test_a_store_whose_test_reads_its_target_needs_no_mask():
    program = loop_of("if A[i] < B[i]:", " B[i] = A[i] + W[i]")
    validate(program, program)
    source = build(program.specialize(N=64), "c:x86-64-v3").source
    assert "load_if" not in source and "store_if" not in source


@pytest.mark.parametrize("store", ["= A[i]", "+= 100"])
def test_bytes_are_stored_back_where_a_test_on_data_fails(store):
    text = "def f(A: i32[64], B: u8[64]):\n for i in tir.vectorized(64):\n  if A[i] > 0: B[i] "
    validate(program := tir.parse(text + store), program)
    assert "store_if" not in build(program, "c:x86-64-v3").source


@pytest.mark.parametrize("kind", ["range", "tir.vectorized"])
@pytest.mark.parametrize(
    "value",
    [
        "W[i + 1] if A[i] > 0 and i + 1 < N else W[i]",
        "W[A[i]] if 0 <= A[i] < N else W[0]",
        "W[i - A[0]] if 0 <= A[0] <= i else A[i]",
        "W[2] if A[i] > 0 and N > 2 else 1",
    ],
)
def test_a_load_that_its_test_keeps_in_bounds_waits_for_it(value, kind):
    program = loop_of(f"B[i] = {value}", kind=kind)
    validate(program, program)


def test_whole_vectors_away_from_a_clamped_border():
    program = loop_of("B[i] = A[max(i - 1, 0)] + A[min(i + 2, N - 1)]")
    validate(program, program)
    source = build(program, "c:x86-64-v3").source
    assert "i32x8_load(&A[i * 8 - 1])" in source and "i32x8_load(&A[i * 8 + 2])" in source
