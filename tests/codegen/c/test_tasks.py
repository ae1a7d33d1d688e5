"""How threads share the iterations of parallel loops."""

import pytest
from plain_python import assert_runs_as, schedule

from tir.codegen import build
from tir.codegen.c.toolchain import compiler, openmp_probe

COUNTS = """
def f(Runs: i32[M, N, 3]):
    for i in range(2, M):
        for j in range(-1, N - 3):
            for k in range(3):
                Runs[i, j + 1, k] += i - 2 * j + k
"""


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_each_iteration_runs_once_on_any_number_of_threads(depth):
    if (runtime := openmp_probe(compiler())) is None:
        pytest.skip("the compiler has no OpenMP")
    sch = schedule(COUNTS)
    for loop in sch.get_loops("Runs")[:depth]:
        sch.parallel(loop)
    kernel, usual = build(sch.program), runtime.omp_get_max_threads()
    sizes = [{"M": m, "N": n} for m, n in [(0, 0), (1, 1), (9, 1), (3, 3), (7, 6), (203, 5)]]
    try:
        for threads in 1, 2, 3, 19:  # the last is more than there are runs
            runtime.omp_set_num_threads(threads)
            assert_runs_as(kernel, COUNTS, sizes)
    finally:
        runtime.omp_set_num_threads(usual)
