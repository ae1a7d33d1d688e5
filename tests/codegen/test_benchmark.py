"""What a benchmark counts and leaves alone.

An asserted time is a mock's. test_runtime.py has the card's part.
"""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from plain_python import MATMUL, schedule

import tir
from tir.analysis.work import operations
from tir.codegen import benchmark, build, runner
from tir.schedule import auto_schedule

ADD = "def add(A: f32[N], s: f32, B: f32[N]):\n for i in range(N):\n  B[i] = B[i] * s + A[i]"
CHASE = "def chase(At: i32[N], Out: f32[N]):\n for i in range(N):\n  Out[At[i]] = 1\n  At[i] += N"
CONVOLUTION = """
def f(A: f32[5, 21], W: f32[6, 5, 3], B: f32[6, 19]):
    for o, x in tir.grid(6, 19):
        B[o, x] = tir.sum(A[c, x + r] * W[o, c, r] for c in range(5) for r in range(3))"""


def test_the_figures(monkeypatch):
    """Each sample reads the clock twice."""
    ticks = itertools.accumulate([0, 50, 0, 0, 0.001, 0, 0.002, 0, 0.003, 0, 0.004, 0, 0.1, 1])
    for module in benchmark, runner:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    timing = build(tir.parse(ADD)).benchmark(N=3000, seconds=0)
    assert (timing.seconds, timing.spread, timing.best) == pytest.approx((0.003, 0.001, 0.001))
    assert (timing.flops, timing.bytes) == (6000, 36000)
    assert repr(timing) == "3 ms ± 33.3%, 0.002 GFLOP/s, 0.012 GB/s, 5 calls"


def test_a_padded_kernel_with_symbolic_sizes():
    sch = schedule(MATMUL)
    sch.pad_einsum("C", [8, 16, 4])
    kernel = build(sch.program)
    timing = kernel.benchmark(M=9, N=17, K=5, seconds=0.01)
    assert (timing.flops, timing.bytes) == (2 * 9 * 17 * 5, 4 * (45 + 85 + 153))
    assert (
        timing.gflops == pytest.approx(timing.flops / timing.seconds / 1e9)
        and 0 < timing.best <= timing.seconds
    )
    assert (
        kernel.benchmark(
            np.ones((2, 3), np.float32), np.ones((4, 3), np.float32).T, seconds=0
        ).flops
        == 48
    )
    assert kernel.benchmark(M=0, N=1, K=1, seconds=0).flops == 0
    assert kernel.benchmark(M=1, N=1, K=1, seconds=0, flops=7).flops == 7


@pytest.mark.parametrize(
    ("text", "target", "sizes", "count"),
    [
        (MATMUL, "c", {"M": 1001, "N": 997, "K": 1003}, 2 * 1001 * 997 * 1003),
        (MATMUL, "cuda:sm_80", {"M": 127, "N": 131, "K": 77}, 2 * 127 * 131 * 77),
        (CONVOLUTION, "c", {}, 2 * 6 * 19 * 15),
        (
            (
                "def f(A: f32[N, N]):\n for i in range(N):\n  for j in range(i):\n   A[i, j] ="
                " tir.exp(A[j, i + 0]) / N"
            ),
            "c",
            {"N": 10},
            90,
        ),
        (
            (
                "def f(A: i8[N], S: i32[()]):\n S[()] = tir.sum(i32(A[N - 1 - i]) * 2 for i in"
                " range(N))"
            ),
            "c",
            {"N": 99999},
            199998,
        ),
        (
            "def f(A: f32[9], n: u8, S: f32[()]):\n S[()] = tir.sum(A[i] for i in range(n))",
            "c",
            {},
            None,
        ),
    ],
    ids=["matmul", "gpu matmul", "convolution", "triangle", "integers", "bound from data"],
)
def test_a_schedule_does_not_change_the_count(text, target, sizes, count):
    program = tir.parse(text).specialize(**sizes)
    assert operations(program) == operations(auto_schedule(program, target).program) == count


def test_recomputing_counts_once():
    sch = schedule("""
def blur(A: f32[10], B: f32[8]):
    T = tir.alloc(f32[10])
    for i in range(10):
        T[i] = A[i] * 3
    for i in range(8):
        B[i] = T[i] + T[i + 1] + T[i + 2]""")
    sch.compute_at("T", sch.get_loops("B")[0])
    assert operations(sch.program) == 10 + 16


def test_the_arguments_stay_as_they_are_and_each_call_starts_from_them():
    at, out = np.arange(4, dtype=np.int32), np.zeros(4, np.float32)
    assert build(tir.parse(CHASE)).benchmark(at, out, seconds=0).calls == 5
    assert (at.tolist(), out.tolist()) == ([0, 1, 2, 3], [0] * 4)


def test_refusals():
    add, chase = build(tir.parse(ADD)), build(tir.parse(CHASE))
    for call, message in [
        (lambda: add.benchmark(), "size N; pass it by name"),
        (lambda: add.benchmark(N=4, seconds=float("inf")), "seconds must be a finite number"),
        (lambda: add.benchmark(N=2**61), "cannot be allocated"),
        (lambda: add.benchmark(np.ones(3), 1.0, np.ones(3)), "argument A has dtype f64"),
        (lambda: chase.benchmark(N=4), "random ones will not do; pass arrays"),
        (lambda: chase.benchmark(np.full(4, 4, np.int32)), "an index of Out is out of bounds"),
        (
            lambda: build(tir.parse(ADD), "cuda:sm_80", emulate=True).benchmark(N=4),
            "an emulated kernel cannot be benchmarked",
        ),
    ]:
        with pytest.raises(tir.CallError, match=message):
            call()
