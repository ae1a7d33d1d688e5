import numpy as np

import tir
from tir.codegen import build
from tir.schedule import Schedule

matmul = tir.parse("""
def matmul(A: f32[7, 5], B: f32[5, 8], C: f32[7, 8]):
    for i, j in tir.grid(7, 8):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(5))
""")
sch = Schedule(matmul)
stages = sch.pad_einsum("C", [4, 4, 1])
print(sch.program)

a, b = np.ones((7, 5), np.float32), np.ones((5, 8), np.float32)
assert np.array_equal(build(sch.program)(a, b), a @ b)

def padded(reduction):
    text = f"def f(A: f32[7], B: f32[7], x: f32, S: f32[()]): S[()] = {reduction} for k in range(7))"
    sch = Schedule(tir.parse(text))
    stages = sch.pad_einsum("S", [4])
    print("; ".join(str(sch.get(block).value) for block in [*stages.reads, "S"]))


padded("tir.sum(A[k] * B[k]")
padded("tir.sum(A[k] / B[k]")
padded("tir.sum(tir.exp(A[k])")
padded("tir.max(A[k]")
padded("tir.sum(A[k] * x")  # x may be infinite, and then 0 * x is NaN

i, j, k = sch.get_loops("C")
io, ii = sch.split(i, [None, 4])
sch.compute_at(stages.reads[0], io)
sch.reverse_compute_at(stages.write, io)
assert len(sch.program.body) == 1
assert np.array_equal(build(sch.program)(a, b), a @ b)

import tir
from tir.schedule import Schedule

sch = Schedule(
    tir.parse("""
def f(A: f32[N], S: f32[()]):
    E = tir.alloc(f32[N])
    for i in range(N):
        E[i] = tir.exp(A[i])
    S[()] = tir.sum(E[k] for k in range(N))
""")
)
sch.pad_for_divisibility({"N": 8})
assert "E[i] = tir.exp(A_pad[i]) if i < N else f32(0.0)" in str(sch.program)
