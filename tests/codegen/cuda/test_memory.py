"""Scopes, layouts in shared memory, vectors and pipelines."""

import pytest
from on_cuda import AMPERE, HOPPER, assert_unbuildable, bind, check_cuda, without
from plain_python import MATMUL, assert_runs_as, refused, schedule

from tir.codegen import build

TRANSPOSE = "def f(A: f32[M, N], B: f32[N, M]):\n for i, j in tir.grid(M, N):\n  B[j, i] = A[i, j]"
SHAPES = [{"M": 17, "N": 12, "K": 44}, {"M": 3, "N": 4, "K": 4}, {"M": 3, "N": 4, "K": 0}]


def through_shared(tile):
    sch = schedule(TRANSPOSE)
    (io, ii), (jo, ji) = (sch.split(loop, [None, tile]) for loop in sch.get_loops("B"))
    sch.reorder(io, jo, ji, ii)
    sch.compute_at(sch.cache_read("B", "A", "shared"), jo)
    bind(
        sch,
        (io, jo, ii, sch.get_loops("A_shared")[-1]),
        "blockIdx.y",
        "blockIdx.x",
        "threadIdx.x",
        "threadIdx.x",
    )
    return sch


def test_storage_align():
    sch = through_shared(32)
    sch.storage_align("A_shared", 0, 0, 32, 1)
    assert "* 33" in check_cuda(sch, TRANSPOSE, [{"M": 40, "N": 70}]).source


@pytest.mark.parametrize("span", [32, 64, 128])
def test_swizzle(span):
    sch = through_shared(32)
    sch.swizzle("A_shared", span)
    assert f"tir_swizzle<{span}, 4>" in check_cuda(sch, TRANSPOSE, [{"M": 40, "N": 70}]).source


def test_swizzle_refuses_other_spans_and_arguments():
    sch = through_shared(32)
    for buffer, span, message in (
        ("A_shared", 48, "32, 64 or 128"),
        ("A", 128, "A is an argument"),
    ):
        with refused(sch, message):
            sch.swizzle(buffer, span)


def test_too_much_shared_memory():
    sch = through_shared(224)
    assert_unbuildable(
        sch,
        r"201728 bytes of shared memory \(A_shared 200704, and 1024 to align\); the limit on sm_80"
        r" is 166912",
    )
    check_cuda(sch, TRANSPOSE, [{"M": 5, "N": 230}], HOPPER)


def test_shared_memory_belongs_to_one_block():
    sch = schedule(TRANSPOSE)
    sch.cache_read("B", "A", "shared")
    sch.bind(sch.get_loops("B")[0], "blockIdx.x")
    assert_unbuildable(
        sch, "A_shared is in shared memory, so one block of threads must write and read it"
    )


@pytest.mark.parametrize("axis", ["blockIdx.x", "threadIdx.x"])
def test_a_temporary_of_symbolic_size_is_private_to_each_iteration(axis):
    text = """
def f(A: f32[5, N], B: f32[5, N]):
    T = tir.alloc(f32[N])
    for i in range(5):
        for j in range(N):
            T[j] = A[i, j] + 1
        for j in range(N):
            B[i, j] = T[N - 1 - j]
"""
    sch = schedule(text)
    bind(
        sch,
        (sch.get_loops("B")[0], sch.split(sch.get_loops("B")[1], [None, 8])[1]),
        axis,
        "threadIdx.y",
    )
    check_cuda(sch, text, [{"N": 19}])


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("f32", 4), ("f16", 8), ("bf16", 8), ("u8", 16), ("f64", 6)]
)
def test_vectors_are_used_only_where_they_are_aligned(dtype, lanes):
    text = (
        f"def f(A: {dtype}[M, N + 1], B: {dtype}[M, N]):\n for i, j in tir.grid(M, N):\n  B[i, j]"
        " += A[i, j + 1] * A[i, j]"
    )
    sch = schedule(text)
    i, j = sch.get_loops("B")
    _, thread, lane = sch.split(j, [None, 4, lanes])
    bind(sch, (i, thread), "blockIdx.x", "threadIdx.x")
    sch.vectorize(lane)
    assert "tir_store(" in check_cuda(sch, text, [{"M": 17, "N": n} for n in (64, 35, 1)]).source


def test_aligned_vectors_need_no_test():
    sch = schedule(
        text := "def f(A: f16[256], B: f16[256]):\n for i in range(256):\n  B[i] = -A[i]"
    )
    thread, lane = sch.split(sch.get_loops("B")[0], [None, 8])
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    source = check_cuda(sch, text).source
    assert "A_vector[8]" in source and "if" not in source


def tiled(is_async, aligned=True):
    sch = schedule(
        MATMUL.replace("):\n    for", "):\n    assert N % 4 == 0 and K % 4 == 0\n    for")
        if aligned
        else MATMUL
    )
    sch.pad_einsum("C", [8, 8, 8])
    (io, ii), (jo, ji), (ko, ki) = (sch.split(loop, [None, 8]) for loop in sch.get_loops("C"))
    sch.reorder(io, jo, ii, ji, ko, ki)
    bind(sch, (io, jo, ii, ji), "blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")
    sch.reverse_compute_at("C_pad", ji)
    for name in ("A_pad", "B_pad"):
        sch.set_scope(name, "shared")
        sch.compute_at(name, ko)
        y, x = sch.get_loops(name)[-2:]
        if is_async:
            x, run = sch.split(x, [None, 4])
            sch.tensorize(run, "cp_async_f32")
        bind(sch, (y, x), "threadIdx.y", "threadIdx.x")
    return sch, ko


@pytest.mark.parametrize(
    ("is_async", "stages"), [(False, 1), (False, 3), (True, 1), (True, 2), (True, 4)]
)
def test_pipelines_and_what_they_wait_for(is_async, stages):
    sch, ko = tiled(is_async)
    sch.pipeline(ko, stages)
    kernel = check_cuda(sch, MATMUL, SHAPES)
    for statement in ["__syncthreads();", *[f"tir_cp_wait<{max(stages - 2, 0)}>();"] * is_async]:
        with pytest.raises(AssertionError, match="Not equal"):
            assert_runs_as(without(kernel, statement), MATMUL, SHAPES[:1])


def test_pipeline_refusals():
    sch, ko = tiled(False)
    with refused(sch, "does not start with a copy to shared memory"):
        sch.pipeline(sch.get_loops("C")[-1], 2)
    with refused(sch, "stages at most"):
        sch.pipeline(ko, 1000)


def test_cp_async_needs_aligned_rows_and_cuda():
    sch, _ = tiled(True, aligned=False)
    assert_unbuildable(
        sch,
        "cp_async_f32 cannot use A: its tiles and their rows must start at multiples of 16 bytes",
        AMPERE,
    )
    assert_unbuildable(sch, "which is for the target cuda, not c", "c")
    assert "cp.async" in build(tiled(True)[0].program, HOPPER).source


def test_a_copy_that_runs_ahead_may_have_a_temporary_of_its_own():
    text = "def f(A: f32[6, 4], B: f32[6, 4]):\n for i, j in tir.grid(6, 4):\n  B[i, j] = A[i, j]"
    sch = schedule(text)
    i, _ = sch.get_loops("B")
    sch.compute_at(outer := sch.cache_read("B", 0, "shared"), i)
    sch.pipeline(i, 2)
    sch.compute_at(sch.cache_read(outer, 0, "shared"), sch.get_loops(outer)[-1])
    check_cuda(sch, text)
