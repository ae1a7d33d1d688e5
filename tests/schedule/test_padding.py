import numpy as np
import pytest
from plain_python import MATMUL, check_schedule, extents, refused, schedule

SIZES = [{"M": 3, "K": 5}, {"M": 4, "K": 8}, {"M": 1, "K": 0}, {"M": 0, "K": 1}]
HEAD = (
    "def f(A: f32[M, K], B: f32[K], W: f32[M], I: i32[K], S: f32[M], P: boolean[M]):\n for i in"
    " range(M):\n  "
)


def infinities(like):
    return np.resize([1, np.inf, -np.inf], like.shape)


def test_extents_round_up_and_only_what_grows_is_copied():
    text = MATMUL.translate(str.maketrans("MNK", "786"))
    sch = schedule(text)
    stages = sch.pad_einsum("C", [4, 8, 1])
    assert extents(sch, "C") == [8, 8, 6]
    assert ([block.name for block in stages.reads], stages.write.name) == (["A_pad"], "C_pad")
    assert {
        name: buffer.shape for name, buffer in sch.program.buffers.items() if "pad" in name
    } == {
        "A_pad": (8, 6),
        "C_pad": (8, 8),
    }
    assert sch.pad_einsum("C", [2, 2, 2]) == ([], None)
    check_schedule(sch, text)


@pytest.mark.parametrize(
    "statement",
    [
        "S[i] = tir.sum(A[i, k] * B[k] for k in range(K))",
        "S[i] = tir.sum(A[i, k] / B[k] + 1 for k in range(K))",
        "S[i] = tir.sum(tir.exp(A[i, k] - W[i]) for k in range(K))",
        "S[i] = tir.sum(A[i, k] * W[i] for k in range(K))",
        "S[i] = tir.sum(A[i, k] * A[i, K - 1 - k] + k for k in range(K))",
        "S[i] = tir.sum(B[I[k]] for k in range(K))",
        "S[i] = tir.sum(7 // I[k] + 1 for k in range(K) if B[k] >= 0)",
        "S[i] = tir.sum(A[i, k] for k in range(2, K))",
        "S[i] = tir.prod(A[i, k] * B[k] for k in range(K))",
        "S[i] = tir.max(-abs(A[i, k]) for k in range(K))",
        "S[i] = tir.max(A[i, k] * B[k] - 9 for k in range(K))",
        "S[i] = tir.min(abs(A[i, k]) + W[i] for k in range(K))",
        "P[i] = tir.any(A[i, k] == 0 for k in range(K))",
        "P[i] = tir.all(A[i, k] != 0 for k in range(K))",
        "for k in range(K): S[i] += A[i, k] * B[k]",
        "for k in range(K): S[i] *= A[i, k]",
        "for k in range(K): S[i] = S[i] * 0.5 + A[i, k]",
    ],
)
def test_padding_is_neutral(statement):
    sch = schedule(HEAD + statement)
    sch.pad_einsum("P" if statement[0] == "P" else "S", [2, 4])
    check_schedule(
        sch, HEAD + statement, SIZES, I=lambda at: abs(at) % max(len(at), 1), W=infinities, A=abs
    )


@pytest.mark.parametrize("reducer", ["argmax", "argmin"])
def test_a_position_is_never_in_the_padding(reducer):
    text = HEAD + f"S[i] = tir.{reducer}(A[i, k] for k in range(K))"
    sch = schedule(text)
    for block in ("S", *sch.get_producers("S")):
        sch.pad_einsum(block, [2, 4])
    check_schedule(sch, text, SIZES[:1], A=np.array([[-np.inf], [np.inf], [0]]))


@pytest.mark.parametrize("index", ["x + r", "2 * x + r", "x + 2 - r"])
def test_a_convolution(index):
    text = f"""
    def f(X: f32[2, 2 * N + 2], W: f32[3, 2, 3], Y: f32[3, N]):
        for o, x in tir.grid(3, N):
            Y[o, x] = tir.sum(X[c, {index}] * W[o, c, r] for c in range(2) for r in range(3))
    """
    sch = schedule(text)
    sch.pad_einsum("Y", [2, 4, 4, 2])
    check_schedule(
        sch, text, [{"N": 5}, {"N": 0}], X=lambda x: np.where(np.arange(x.shape[1]) == 4, np.inf, x)
    )


def test_one_buffer_read_in_two_roles():
    text = (
        "def f(A: f32[M, K], C: f32[M, M]):\n for i, j, k in tir.grid(M, M, K):\n  C[i, j] += A[i,"
        " k] * A[j, k]"
    )
    sch = schedule(text)
    sch.pad_einsum("C", [2, 8, 3])
    check_schedule(sch, text, SIZES)


def test_the_copies_become_the_packing():
    sch = schedule(MATMUL)
    sch.pad_einsum("C", [3, 8, 2])
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji) = sch.split(i, [None, 3]), sch.split(j, [None, 8])
    sch.reorder(jo, io, k, ii, ji)
    sch.compute_at("B_pad", jo)
    sch.compute_at("A_pad", io)
    sch.reverse_compute_at("C_pad", io)
    sch.unroll(ii)
    sch.vectorize(ji)
    sch.parallel(jo)
    check_schedule(
        sch,
        MATMUL,
        [{"M": m, "N": n, "K": k} for m, n, k in [(7, 17, 5), (3, 8, 2), (1, 1, 0), (0, 1, 1)]],
    )


def test_refusals():
    sch = schedule(MATMUL)
    with refused(sch, r"a factor for each of its axes \(i, j, k\)"):
        sch.pad_einsum("C", [4, 4])
    with refused(sch, "whole number"):
        sch.pad_einsum("C", [4, None, 4])
    sch.split(sch.get_loops("C")[0], [None, 2])
    with refused(sch, "pad before splitting"):
        sch.pad_einsum("C", [4, 4, 4])
