"""Vectors that run across memory or backwards are loaded and stored whole, and shuffled."""

import re

import pytest

import tir
from tir.codegen import build, validate

TILES = """
def f(A: {dtype}[N, {rows} + 1], B: {dtype}[{rows}, N], C: {dtype}[N, {rows} + 2]):
    for j in tir.vectorized(N):
        for i in tir.unrolled({rows}):
            B[i, j] = A[j, i + 1]
    for j in tir.vectorized(N):
        for i in tir.unrolled({rows}):
            C[j, i + 2] += B[i, j]
"""
CHANNELS = """
def f(A: {dtype}[{count}, {channels}], B: {dtype}[{count} * {channels}]):
    for j in tir.vectorized({count}):
        for c in tir.unrolled({channels}):
            B[j * {channels} + c] = A[j, {channels} - 1 - c]
"""
# A ends with the last element that is read.
STRIDED = """
def f(A: {dtype}[N * {step} + 1], B: {dtype}[N + 1], C: {dtype}[N + 1], D: {dtype}[N + 1]):
    for j in tir.vectorized(N + 1):
        B[j] = A[j * {step}]
    for j in tir.vectorized(N + 1):
        C[N - j] += A[(N - j) * {step}]
    for j in tir.vectorized(N + 1):
        if j >= 2:
            D[N - j] = A[(j - 2) * {step}]
"""


def goes_lane_by_lane(text):
    source = build(tir.parse(text), "c:x86-64-v4").source
    return bool(re.search(r"lane <|_gather", source))


@pytest.mark.parametrize(
    ("dtype", "rows"), [("f32", 16), ("i32", 4), ("f64", 8), ("f16", 7), ("u8", 16), ("u8", 4)]
)
def test_tiles(machine, dtype, rows):
    program = tir.parse(TILES.format(dtype=dtype, rows=rows))
    validate(program, program, machine, [{"N": 64}, {"N": 75}])


@pytest.mark.parametrize(
    ("dtype", "channels"), [("u8", 3), ("f32", 2), ("f64", 3), ("boolean", 4), ("i16", 8)]
)
def test_channels(machine, dtype, channels):
    program = tir.parse(CHANNELS.format(dtype=dtype, channels=channels, count="N"))
    validate(program, program, machine, [{"N": 64}, {"N": 75}])


@pytest.mark.parametrize(
    ("dtype", "step"), [("f32", 1), ("f32", 2), ("u8", 3), ("f64", 2), ("bf16", 5)]
)
def test_strides(machine, dtype, step):
    program = tir.parse(STRIDED.format(dtype=dtype, step=step))
    validate(program, program, machine, [{"N": last} for last in (0, 4, 63, 77)])


def test_whole_vectors_take_no_lane_by_itself():
    assert not goes_lane_by_lane(TILES.replace("N", "32").format(dtype="f32", rows=8))
    assert not goes_lane_by_lane(CHANNELS.format(dtype="u8", channels=3, count=128))
    assert not goes_lane_by_lane(STRIDED.format(dtype="f32", step=3))


@pytest.mark.parametrize(
    "body",
    [
        "A[j, i + 1] += A[j, i]",
        "A[j, i] = A[j, i + 1] * 2",
        "A[j, 4 - i] = A[j, i] + 1",
        "A[j, i] = i\n   A[j, 0] += A[j, 2]",
    ],
)
def test_no_access_passes_another_to_its_element(body):
    program = tir.parse(
        "def f(A: i32[16, 5]):\n"
        f" for j in tir.vectorized(16):\n  for i in tir.unrolled(4):\n   {body}"
    )
    validate(program, program)


def test_sums_across_memory_stay_in_registers(machine):
    program = tir.parse(
        "def f(P: f32[K, 3], F: f32[32, 3]):\n for i in tir.vectorized(32):\n  for k in range(K):\n"
        "   for c in tir.unrolled(3):\n    F[i, c] += P[k, c] * i"
    )
    validate(program, program, machine, [{"K": 0}, {"K": 5}])
