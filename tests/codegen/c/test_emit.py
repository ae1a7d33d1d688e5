"""The generated C. After a change to it, run these with TIR_UPDATE_GOLDEN=1 and read the
difference.
"""

import os
import platform
from pathlib import Path

import pytest
from plain_python import MATMUL, check_schedule, schedule

from tir.codegen import build
from tir.codegen.lower import lower
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.ir.tree import touched

ROWS = """
def exp_sums(A: f32[M, N], S: f32[M]):
    for i in range(M):
        S[i] = tir.sum(tir.exp(A[i, k]) for k in range(N))
"""
GATHER = """
def gather(Table: f32[M], At: i32[N], scale: f32, Out: f32[N]):
    for i in range(N):
        Out[i] = Table[At[i]] * scale
"""


def padded_matmul():
    sch = schedule(MATMUL.replace("M", "15").replace("N", "31").replace("K", "20"))
    sch.pad_einsum("C", [2, 16, 1])
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji) = sch.split(i, [None, 2]), sch.split(j, [None, 16])
    sch.reorder(jo, io, k, ii, ji)
    sch.compute_at("B_pad", jo)
    sch.compute_at("A_pad", io)
    sch.reverse_compute_at("C_pad", io)
    sch.unroll(ii)
    sch.vectorize(ji)
    return sch


def exp_sums():
    sch = schedule(ROWS)
    i, k = sch.get_loops("S")
    sch.parallel(i)
    sch.vectorize(k)
    return sch


def gather():
    return schedule(GATHER)


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the files are for x86's vectors of 32 bytes"
)
@pytest.mark.parametrize("make", [padded_matmul, exp_sums, gather])
def test_golden(monkeypatch, make):
    monkeypatch.setenv("CC", "cc -march=haswell")
    source, path = (
        build(make().program).source,
        Path(__file__).parent / "golden" / f"{make.__name__}.c",
    )
    if os.environ.get("TIR_UPDATE_GOLDEN"):
        path.write_text(source)
    assert source == path.read_text()


@pytest.mark.parametrize(
    "names",
    [
        "main double errno NULL expf float",
        "größe 行 u884c π λ σ",
        "tir_entry tir_fault scratch sizes lane arguments",
        "f _ __asm__ _Bool f32x8 i64_div",
        "f f_kernel TIR_UNROLL omp_get_thread_num tir_0 vtir_0",
        "kernel memset linux mask V value",
    ],
)
def test_any_name_that_python_allows(names):
    function, source, result, size, row, column = names.split()
    text = f"""
    def {function}({source}: f32[3, {size}], {result}: f32[3, {size}]):
        for {row}, {column} in tir.grid(3, {size}):
            {result}[{row}, {column}] = tir.exp({source}[{row}, {column}]) + {column} // ({row} + 1)
    """
    sch = schedule(text)
    outer, inner = sch.get_loops(result)
    sch.compute_at(sch.cache_read(result, source), outer)
    sch.parallel(outer)
    sch.vectorize(inner)
    check_schedule(sch, text, [{size: 11}])


def test_sums_stay_in_registers_where_a_guard_cuts_only_the_last_vector():
    text = """
def f(P: f32[203], F: f32[203, 2]):
    for i, j in tir.grid(203, 203):
        s = P[j] - P[i]
        F[i, 0] += s
        F[i, 1] += s * s
"""
    sch = schedule(text)
    _, inner = sch.split(sch.get_loops("s")[0], [None, 160])
    sch.vectorize(inner)
    check_schedule(sch, text)
    lowered = lower(sch.program, 32)
    hot = next(loop for loop in find(lowered.body, For) if loop.var == "j")
    assert "F" not in touched(hot)
