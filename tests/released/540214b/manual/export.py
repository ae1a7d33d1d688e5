import numpy as np

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

matvec = tir.parse("""
def matvec(A: f32[M, K], X: f32[K], Y: f32[M]):
    for i in range(M):
        Y[i] = tir.sum(A[i, k] * X[k] for k in range(K))
""")
kernel = build(auto_schedule(matvec).program)

timing = kernel.benchmark(M=127, K=255, seconds=0.05)
assert timing.flops == 2 * 127 * 255
timing = kernel.benchmark(np.ones((64, 64), np.float32), np.ones(64, np.float32), seconds=0.05)

exported = kernel.export("kernels")
print(*(line for line in exported.header.read_text().splitlines() if line.endswith(");")), sep="\n")
