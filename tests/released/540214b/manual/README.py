import numpy as np
import tir
from tir import f32
from tir.codegen import build, validate
from tir.schedule import Schedule

M, N, K = tir.sizes("M", "N", "K")


@tir.program
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))


sch = Schedule(matmul.specialize(M=127, N=127, K=127))
sch.pad_einsum("C", [4, 16, 1])  # by factor: 128 x 128 x 127
i, j, k = sch.get_loops("C")
io, ii = sch.split(i, [None, 4])
jo, ji = sch.split(j, [None, 16])
sch.reorder(io, jo, k, ii, ji)
sch.unroll(ii)
sch.vectorize(ji)

validate(sch.program, matmul)  # compiles, runs between guard pages, compares
c = build(sch.program, "c")(*np.ones((2, 127, 127), np.float32))
