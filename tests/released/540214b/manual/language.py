import numpy as np

import tir
from tir import f32
from tir.codegen import build

M, N, K = tir.sizes("M", "N", "K")


@tir.program
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))


a, b = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
assert np.array_equal(build(matmul)(a, b), a @ b)
assert np.array_equal(tir.interpret(matmul, a, b), a @ b)  # in NumPy, with no compiler
assert matmul.specialize(M=2, K=3).buffers["A"].shape == (2, 3)

def elementwise(dtype, function):
    @tir.program
    def apply(X: dtype[N], Y: dtype[N]):
        for i in range(N):
            Y[i] = function(X[i])

    return apply


relu = elementwise(tir.i8, lambda x: tir.maximum(x, 0))
assert build(relu)(np.array([-3, 4], np.int8)).tolist() == [0, 4]

assert tir.parse(str(matmul)) == matmul

builder = tir.Builder("row_sums")
A, S = builder.arg("A", f32[M, N]), builder.arg("S", f32[M])
with builder.grid(i=M) as (i,):
    builder.reduce(S[i], "sum", lambda k: A[i, k], k=N)
assert build(builder.finish())(a).tolist() == [3, 3]
