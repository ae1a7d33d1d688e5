import tir
from tir.codegen import build, validate
from tir.schedule import Schedule, auto_schedule

matmul = tir.parse("""
def matmul(A: f16[M, K], B: f16[K, N], C: f16[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(f32(A[i, k]) * f32(B[k, j]) for k in range(K))
""").specialize(M=100, N=72, K=136)
sch = auto_schedule(matmul, "cuda:sm_90a")
print(sch.trace)  # ordinary steps, to copy and change
print(validate(sch.program, matmul, "cuda:sm_90a"))

transpose = tir.parse("""
def transpose(A: f32[M, N], B: f32[N, M]):
    for i, j in tir.grid(M, N):
        B[j, i] = A[i, j]
""")
sch = Schedule(transpose)
(io, ii), (jo, ji) = (sch.split(loop, [None, 32]) for loop in sch.get_loops("B"))
sch.reorder(io, jo, ji, ii)
tile = sch.cache_read("B", "A", "shared")
sch.compute_at(tile, jo)
sch.storage_align(tile, 0, 0, 32, 1)  # rows of 33
sch.bind(io, "blockIdx.y")
sch.bind(jo, "blockIdx.x")
sch.bind(ii, "threadIdx.x")
sch.bind(sch.get_loops(tile)[-1], "threadIdx.x")
assert "__syncthreads" in build(sch.program, "cuda:sm_80", emulate=True).source

scale = tir.parse("def scale(X: f32[2], Y: f32[2]):\n for i in range(2):\n  Y[i] = X[i] * 2")
tir.define_intrinsic("double_two", scale, "$Y[0] = $X[0] * 2, $Y[1] = $X[1] * 2;", target="cuda")

double = tir.parse("def double(A: f32[64], B: f32[64]):\n for i in range(64):\n  B[i] = A[i] * 2")
sch = Schedule(double)
thread, pair = sch.split(sch.get_loops("B")[0], [None, 2])
sch.bind(thread, "threadIdx.x")
sch.tensorize(pair, "double_two")
validate(sch.program, double, "cuda:sm_80")
