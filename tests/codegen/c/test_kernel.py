"""Kernels among threads, processes and large temporaries. tests/tir/test_arguments.py has the
checks of a call.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plain_python import MATMUL, random_array, schedule, start_python

import tir
from tir.codegen import build

REVERSE = """
def f(A: f32[N]):
    T = tir.alloc(f32[N])
    for i in range(N):
        T[i] = A[i]
    for i in range(N):
        A[i] = T[N - 1 - i]
"""


def test_threads_call_one_kernel():
    sch = schedule(MATMUL)
    sch.cache_read("C", "B")
    sch.parallel(sch.get_loops("C")[0])
    kernel = build(sch.program)

    def is_right(seed):
        a, b = random_array(
            np.random.default_rng(seed), np.float32, (2, 60 + seed % 3, 60 + seed % 3)
        )
        return np.array_equal(kernel(a, b), a @ b)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(60)))


def test_a_large_temporary_is_not_on_the_stack():
    kernel, a = build(tir.parse(REVERSE).specialize(N=2**22)), np.arange(2**22, dtype=np.float32)
    kernel(a)
    assert kernel.scratch_bytes() == a.nbytes and np.array_equal(a[::-1], np.arange(2**22))


def test_temporaries_that_no_memory_holds():
    text = (
        "def f(A: f32[0, N], S: f32[()]):\n T = tir.alloc(f32[N, N])\n for i, j in tir.grid(N,"
        " N):\n  T[i, j] = 1\n"
    )
    kernel = build(
        tir.parse(text + " S[()] = tir.sum(T[i, j] for i in range(N) for j in range(N))")
    )
    with pytest.raises(tir.CallError, match="not enough memory"):
        kernel(np.empty((0, 2**40), np.float32))
    assert kernel(np.empty((0, 3), np.float32)) == 9


def test_calls_keep_no_references():
    kernel = build(tir.parse(REVERSE))
    for size in range(1100):  # more shapes than plans are kept
        a = np.arange(size, dtype=np.float32)
        count = sys.getrefcount(a)
        for _ in range(3):
            kernel(a)
        assert sys.getrefcount(a) == count and np.array_equal(a[::-1], np.arange(size))


def test_many_arguments():
    names = [f"A{at}" for at in range(40)]
    kernel = build(
        tir.parse(
            f"def f({', '.join(f'{name}: i32[1]' for name in names)}):\n A39[0] = A0[0] + A38[0]"
        )
    )
    for _ in range(2):
        assert kernel(*np.arange(1, 40, dtype=np.int32)[:, None]) == 40


def test_a_forked_child_can_run_a_parallel_kernel():
    code = """
    import os, signal, warnings, numpy as np, tir.codegen, plain_python
    warnings.simplefilter("ignore")
    sch = plain_python.schedule(plain_python.MATMUL)
    sch.parallel(sch.get_loops("C")[0])
    kernel, a = tir.codegen.build(sch.program), np.ones((4, 4), np.float32)
    kernel(a, a)
    if not os.fork():
        signal.alarm(60)
        os._exit(int(kernel(a, a).sum()))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert start_python(code, OMP_NUM_THREADS="2").communicate()[0] == "64\n"
