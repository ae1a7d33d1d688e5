"""The counters, on kernels whose counts follow from NVIDIA's rules."""

from dataclasses import replace

import numpy as np
import pytest
from on_cuda import AMPERE, HOPPER, bind, matmul_text, operands

import tir
from tir.codegen import as_target, profile
from tir.codegen.profiler.occupancy import occupancy
from tir.schedule import Schedule, auto_schedule

KERNELS = """
def f(A: f32[32, 32], At: i32[64], B: f32[32, 32], C: f32[32], H: i32[4]):
    for i, j in tir.grid(32, 32):
        B[j, i] = A[i, j]
    for t, k in tir.grid(32, 32):
        if (k + t) % 2 == 0:
            C[t] = A[0, t]
    for n in range(64):
        H[At[n]] += 1
"""


@pytest.fixture(scope="module")
def launches():
    sch = Schedule(tir.parse(KERNELS))
    i, j = sch.get_loops("B")
    sch.reorder(j, i)
    sch.bind(block := sch.add_unit_loop(j), "blockIdx.x")
    tile = sch.cache_read("B", "A", "shared")
    sch.compute_at(tile, block)
    bind(sch, (i, sch.get_loops(tile)[-1]), "threadIdx.x", "threadIdx.x")
    sch.bind(sch.get_loops("C")[0], "threadIdx.x")
    sch.bind(sch.get_loops("H")[0], "threadIdx.x")

    a, at = np.arange(1024, dtype=np.float32).reshape(32, 32), np.arange(64, dtype=np.int32) % 4
    b, c, h = np.zeros_like(a), np.zeros(32, np.float32), np.zeros(4, np.int32)
    found = profile(sch.program, AMPERE, a, at, b, c, h)
    assert (b == a.T).all() and (c == a[0]).all() and (h == 16).all()
    return found


def test_counts_by_statement(launches):
    filling, reading = launches[0].statements
    assert filling.text.startswith("A_shared[") and reading.text.startswith("B[")
    assert (filling.loaded_bytes, filling.load_efficiency, filling.shared_passes) == (4096, 1, 1)
    assert (reading.stored_bytes, reading.shared_requests, reading.shared_passes) == (4096, 32, 32)
    assert launches[0].bounds()["load/store"] == pytest.approx((32 * 32 + 3 * 32) / 1.41e9)
    assert (launches[2].global_atomics, launches[2].shared_atomics) == (64, 0)


def test_lanes_that_skip_an_iteration_stay_in_step(launches):
    """Even and odd lanes take turns, so they never share a request."""
    assert (launches[1].loaded_bytes, launches[1].load_efficiency) == (32 * 16 * 4, 0.5)


def test_the_table_names_the_worst_statement(launches):
    line = launches[0].statements[1].line
    assert f"worst: line {line}, whose bank conflicts take 32 times the passes" in str(launches)
    assert "at least 0.79 µs on cuda:sm_80, set by load/store" in str(launches[0])
    marked_up = replace(launches[0].statements[0], text='a<b && "c"')
    page = replace(launches[0], statements=(marked_up,))._repr_html_()
    assert "a&lt;b &amp;&amp; &quot;c&quot;" in page and "a<b" not in page


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_asynchronous_copies_and_tensor_cores(target):
    program = tir.parse(matmul_text("f16")).specialize(M=40, N=64, K=64)
    a, b = operands("f16", (40, 64), (64, 64))
    (launch,) = profile(auto_schedule(program, target).program, target, a, b)
    assert launch.distinct_sectors * 32 == a.nbytes + b.nbytes + 40 * 64 * 4
    assert launch.loaded_bytes == a.nbytes + b.nbytes and launch.load_efficiency == 1
    assert launch.tensor_bytes == 2 * 64**3 and launch.shared_passes == 1


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "warps"),
    [(256, 32, 0, 64), (256, 33, 0, 48), (32, 16, 0, 32), (128, 32, 41 << 10, 12), (96, 255, 0, 6)],
)
def test_occupancy(threads, registers, shared_bytes, warps):
    assert occupancy(as_target(AMPERE), threads, registers, shared_bytes) == warps / 64


def test_only_cuda_has_a_profile():
    with pytest.raises(tir.BuildError, match="only CUDA can be profiled"):
        profile(tir.parse(KERNELS), "c")
