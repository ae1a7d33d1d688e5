import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from plain_python import MATMUL, assert_runs_as

import tir
from tir.schedule import shard

SIZES = [{"M": 7, "N": 5, "K": 9}, {"M": 2, "N": 2, "K": 2}, {"M": 0, "N": 3, "K": 0}]
STATISTICS = """
def f(A: f32[M, K], Top: f32[M], Total: f32[M], Twice: f32[M, K], Other: f32[N]):
    for i in range(M):
        Top[i] = tir.max(-abs(A[i, k]) for k in range(K))
        for k in range(K):
            Total[i] += tir.exp(A[i, k])
            Twice[i, k] = A[i, k] * 2
    for j in range(N):
        Other[j] += 1
"""


@pytest.mark.parametrize(
    "text, dimension, combine",
    [
        (MATMUL, "M", {"C": "join"}),
        (MATMUL, ("B", 1), {"C": "join"}),
        (MATMUL, "K", {"C": "sum"}),
        (STATISTICS, "K", {"Top": "max", "Total": "sum", "Twice": "join", "Other": "same"}),
    ],
)
def test_four_uneven_shards(text, dimension, combine):
    sharded = shard(tir.parse(text), dimension, 4)
    assert sharded.combine == combine
    assert tir.parse(str(sharded.program)) == sharded.program
    with ThreadPoolExecutor(2) as executor:
        assert_runs_as(partial(sharded.run, executor), text, SIZES)


def test_two_elements_on_four_processes():
    sharded = shard(tir.einsum("k,k->", tir.f32[2], tir.f32[2]), ("A", 0), 4)
    assert sharded.program.buffers["A"].shape == (1,)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        assert sharded.run(executor, np.float32([2, 3]), np.float32([5, 7])) == 31


@pytest.mark.parametrize(
    "body, message",
    [
        ("B[i] = A[i] + A[0]", r"A\[0\], which may lie in another shard"),
        ("B[i] = A[i] + i", "position in it as a number"),
        ("B[i] = A[i] / N", "would not know N"),
        ("B[i] = A[i] / tir.sum(A[k] for k in range(N))", "twice"),
    ],
)
def test_a_shard_that_would_need_the_others(body, message):
    with pytest.raises(tir.ScheduleError, match=message):
        shard(tir.parse(f"def f(A: f32[N], B: f32[N]):\n for i in range(N):\n  {body}"), "N", 2)
