"""Indices from data: a check leaves its loops, and fails just where the interpreter's does."""

import numpy as np
import pytest
from plain_python import TYPES

import tir
from tir.codegen import build, validate
from tir.schedule import Schedule

SPARSE = """
def f(start: i32[N + 1], column: i32[Z], entry: f32[Z], X: f32[N, {width}], Y: f32[N, {width}]):
    for i, j in tir.grid(N, {width}):
        Y[i, j] = tir.sum(entry[p] * X[column[p], j] for p in range(start[i], start[i + 1]))
"""
FAR = 2**30  # an access this far off would crash


def sparse_times_dense():
    sch = Schedule(tir.parse(SPARSE.format(width=48)))
    _, j, p = sch.get_loops("Y")
    sch.reorder(p, j)
    sch.vectorize(j)
    return sch


def sparse_on_threads():
    sch = sparse_times_dense()
    sch.parallel(sch.get_loops("Y")[0])
    return sch


def sparse_times_vector():
    sch = Schedule(tir.parse(SPARSE.format(width=1)))
    sch.vectorize(sch.get_loops("Y")[-1])
    return sch


def sparse_with_split_terms():
    sch = Schedule(tir.parse(SPARSE.format(width=1)))
    sch.vectorize(sch.split(sch.get_loops("Y")[-1], [None, 8])[1])
    return sch


SCHEDULES = [sparse_times_dense, sparse_on_threads, sparse_times_vector, sparse_with_split_terms]


def sparse_inputs():
    start = np.array([0, 0, 3, 19, 19, 60, 55], np.int32)
    return {"start": start, "column": np.arange(60, dtype=np.int32) * 5 % 6}


@pytest.mark.parametrize("make", SCHEDULES)
def test_sparse_rows(machine, make):
    program = make().program
    validate(program, program, machine, [{"N": 6, "Z": 60}], inputs=sparse_inputs())


@pytest.mark.parametrize("make", SCHEDULES)
def test_a_bad_index_in_any_term_is_found(make):
    program = make().program
    kernel, width = build(program), program.buffers["X"].shape[1]
    entry, dense = np.ones(60, np.float32), np.ones((6, width), np.float32)

    def run(name, at, value):
        inputs = sparse_inputs()
        inputs[name][at] = value
        kernel(*inputs.values(), entry, dense, np.empty_like(dense))

    for at in range(60):
        for value in (-1, 6, FAR):
            with pytest.raises(tir.CallError, match="index of X"):
                run("column", at, value)
    for at, value in [(0, -1), (0, -FAR), (6, 61), (6, FAR)]:
        with pytest.raises(tir.CallError, match="index of (entry|column)"):
            run("start", at, value)
    run("start", 0, FAR)  # a row with no terms may start anywhere
    run("start", 6, -FAR)


def test_a_term_is_checked_once():
    source = build(sparse_times_dense().program, "c:x86-64-v4").source
    terms = source[source.index("for (i64 p") : source.rindex("_fma(")]
    assert terms.count("tir_check") == 1
    assert "_store(" not in terms


LOOKUPS = {
    "plain": "B[i] = T[At[i]]",
    "computed": "B[i] = T[(At[i] ^ 1) ^ 1]",
    "nested": "B[i] = T[At[At[i]]]",
    "scattered": "T[At[i]] += B[i]",
    "selected": "B[i] = T[At[i]] if i % 3 == 0 else 0",
    "guarded": "if B[i] > 0: B[i] = T[At[i]]",
}


def lookup(kind, index, dtype):
    loop = "range" if kind == "scattered" else "tir.vectorized"
    head = f"def f(At: {index}[N], T: {dtype}[20], B: {dtype}[N]):"
    return tir.parse(f"{head}\n for i in {loop}(N):\n  {LOOKUPS[kind]}")


@pytest.mark.parametrize(
    ("kind", "index", "dtype"),
    [
        *((kind, "i32", "f32") for kind in LOOKUPS),
        ("plain", "i32", "f64"),
        ("plain", "i8", "i64"),
        ("plain", "u32", "u8"),
        ("plain", "i64", "i32"),
        ("plain", "u64", "f16"),
    ],
)
def test_lookups(machine, kind, index, dtype):
    program, count = lookup(kind, index, dtype), 37
    good = (np.arange(count) * 7 % 20).astype(TYPES[index])
    validate(program, program, machine, [{"N": count}], inputs={"At": good})

    kernel, limits = build(program, machine), np.iinfo(TYPES[index])
    for at in (0, 15, 18, 36):
        for value in {limits.min, limits.max, 40} - {0}:
            bad = good.copy()
            bad[at] = value
            with pytest.raises(tir.CallError, match="out of bounds"):
                kernel(bad, np.ones(20, TYPES[dtype]), np.ones(count, TYPES[dtype]))


@pytest.mark.parametrize("kind", ["selected", "guarded"])
def test_an_index_that_is_not_used_may_be_anything(machine, kind):
    program, is_used = lookup(kind, "i32", "f32"), np.arange(37) % 3 == 0
    inputs = {"At": np.where(is_used, 19, FAR).astype(np.int32), "B": is_used.astype(np.float32)}
    validate(program, program, machine, [{"N": 37}], inputs=inputs)


def test_a_loop_that_does_not_run_checks_nothing():
    program = tir.parse(
        "def f(At: i32[1], T: f32[4, N], B: f32[N]):\n"
        " for j in tir.vectorized(N):\n  B[j] = T[At[0], j]"
    )
    validate(program, program, sizes=[{"N": 0}], inputs={"At": np.array([FAR], np.int32)})


def test_an_index_that_the_loop_changes_is_checked_each_time():
    program = tir.parse(
        "def f(At: i32[1], T: i32[4]):\n for t in range(3):\n  At[0] = T[At[0]]\n  T[0] += 0"
    )
    with pytest.raises(tir.CallError, match="index of T"):
        build(program)(np.zeros(1, np.int32), np.array([1, FAR, 0, 0], np.int32))
