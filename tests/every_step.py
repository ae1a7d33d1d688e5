"""Schedules that between them take every primitive, and so print every annotation."""

from plain_python import schedule

TEXTS = {
    "matmul": """
def matmul(A: f32[M, 6], B: f32[6, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(6))
""",
    "blur": """
def blur(A: f32[8], B: f32[8], C: f32[8]):
    T = tir.alloc(f32[10])
    U = tir.alloc(f32[8])
    V = tir.alloc(f32[8])
    for i in range(10):
        T[i] = A[i - 1] if 1 <= i < 9 else 0
    for i in range(8):
        U[i] = T[i] + T[i + 1] - T[i + 2]
        V[i] = U[i] * 2
        B[i] = V[i] + 1
    for i in range(8):
        C[i] = A[i]
""",
    "copy": """
def copy(A: f32[8, 4], B: f32[8, 4]):
    for i, j in tir.grid(8, 4):
        B[i, j] = A[i, j]
""",
    "layers": """
def layers(A: f32[2, 6], B: f32[2, 6]):
    for i in range(6):
        B[0, i] = A[0, i] + 1
    for i in range(6):
        B[1, i] = A[1, i] + 1
""",
    "sweeps": """
def sweeps(A: f32[7], S: f32[7]):
    D = tir.alloc(f32[7, 3])
    for i in range(1, 7):
        S[i] = S[i - 1] + A[i]
    for i, j in tir.grid(7, 3):
        D[i, j] = D[i - 1, j] * 2 if i > 0 else A[j]
    for i in range(3):
        s = D[6, i] * A[i]
        S[i] -= s * s
""",
    "bytes": """
def bytes(A: u8[7], B: i32[7]):
    for i in range(7):
        B[i] = i32(A[i]) * 3 + (A[i] + 200)
""",
    "triangle": """
def triangle(A: f32[6, 6], B: f32[6, 6], C: f32[6, 6]):
    for i, j in tir.grid(6, 6):
        if A[i, j] > 0:
            C[i, j] = 1
        else:
            C[i, j] = A[i, j]
    for i, k in tir.grid(6, 6):
        for j in range(i + 1):
            C[i, j] += A[i, k] * (B[k, j] - 1)
""",
    "causal": """
def causal(A: f32[6, 6], V: f32[6], B: f32[6]):
    X = tir.alloc(f32[6, 6])
    Top = tir.alloc(f32[6])
    for i, j in tir.grid(6, 6):
        X[i, j] = A[i, j] + (0.0 if j <= i else -tir.inf)
    for i in range(6):
        Top[i] = tir.max(X[i, j] for j in range(6))
    for i in range(6):
        B[i] = tir.sum(tir.exp(X[i, j] - Top[i]) * V[j] for j in range(6))
""",
}
STEPS = {
    "tiles": """matmul
sch.pad_einsum("C", [2, 4, 1])
i, j, k = sch.get_loops("C")
jo, ji = sch.split(j, [None, 4])
sch.reorder(k, ji)
sch.vectorize(ji)
sch.unroll(k)
sch.prefetch(jo, "A_pad", ahead=2)
sch.decompose_reduction("C", k)
sch.transform_layout("B_pad", lambda k, j: (j // 4, k, j % 4), pad_value=float("-inf"))
sch.parallel(sch.fuse(*sch.get_loops("C_pad")))""",
    "partials": """matmul
sch.reindex("C", [["k"]])
sch.rfactor(sch.get_loops("C")[2], factor_axis=1)
sch.transform_layout("A_reindex", lambda i, k: (k, M - 1 - i))""",
    "window": """blur
sch.compute_inline("U")
sch.reverse_compute_inline("B")
sch.compute_at("T", i := sch.get_loops("V")[0])
sch.rolling_buffer("T")
sch.set_scope("T", "local")
sch.merge(i, sch.get_loops("C")[0])""",
    "ranges": """blur
sch.decompose_padding("T", sch.get_loops("T")[0])
first, second = sch.fission(sch.get_loops("U")[0], after="U")
sch.reverse(second)
sch.loop_partition(first, [3, None])
sch.skew(sch.get_loops("C")[0], by=sch.add_unit_loop(sch.get_loops("C")[0]), factor=2)
sch.reverse_compute_at(sch.cache_write("B", 0, "local"), second)""",
    "divisible": """matmul
sch.pad_for_divisibility({"N": 4, ("A", 1): 4})
sch.ensure_padding("A_pad", 1)
sch.transform_layout("B_pad", "{0,1:T(2,2)}")""",
    "ring": """copy
i, j = sch.get_loops("B")
sch.compute_at(copy := sch.cache_read("B", "A", "shared"), i)
sch.storage_align(copy, 0, axis=0, factor=8, offset=4)
sch.swizzle("A_shared", 32)
sch.tensorize(sch.get_loops(copy)[-1], "cp_async_f32")
sch.bind(j, "threadIdx.x")
sch.pipeline(i, 2)""",
    "wider": """bytes
sch.set_dtype(sch.cache_read("B", "A").name, "i16")""",
    "by_hand": """copy
sch.rewrite('''def copy(A: f32[8, 4], B: f32[8, 4]):
 for j, i in tir.grid(4, 8):
  B[i, j] = A[i, j]''')
sch.vectorize(sch.get_loops("B")[1])""",
    "times": """sweeps
sch.as_reduction("S_1")
sch.blocked_scan(sch.get_loops("S")[0], 4)
sch.privatize("s", sch.get_loops("s")[0])
sch.reschedule({"D": lambda i, j: (j, i // 2, i >= 3, i)})
sch.fold_storage("D", lambda i, j: (i % 2, j))""",
    "panels": """triangle
sch.merge_branches("C")
i, k, j = sch.get_loops("C_2")
jo, ji = sch.split(j, [None, 4], absolute=True)
sch.reorder(jo, i, k, ji)
sch.vectorize(ji)
sch.precompute("C_2", jo, k, ji, whole_tiles=True)
sch.accumulate_at("C_2", i, whole_tiles=True)""",
    "choices": """copy
i, j = sch.get_loops("B")
sch.split(i, [None, sch.sample_tile(i, most=6, default=3)])
sch.split(j, sch.sample_categorical([[None, 2], [2, None]], default=[None, 3], name="factors"))""",
    "groups": """layers
with sch.group("B", "B", repeats=["B_1"]) as part:
    part.vectorize(part.split(part.get_loops("B")[0], [None, 4])[1])""",
    "online": """causal
sch.rewrite_mask("X", "select", assume_finite=["A"])
jo, ji = sch.split(sch.get_loops("Top")[1], [None, 4])
sch.fuse_reductions("B", jo)
sch.compute_at("X", jo, whole_tiles=True)
sch.skip_neutral(jo, assume_finite=["V"])""",
}


def text_of(name):
    return TEXTS[STEPS[name].split()[0]]


def scheduled(name):
    sch = schedule(text_of(name))
    exec(STEPS[name].partition("\n")[2], {"sch": sch, "M": next(iter(sch.program.params)).shape[0]})
    return sch
