import tir
from tir.schedule import Schedule, Trace, auto_schedule


def start(text, block):
    """A new schedule, and the loops around one of its blocks."""
    sch = Schedule(tir.parse(text))
    return sch, *sch.get_loops(block)

COPY = """
def f(A: f32[4, 10], B: f32[4, 10]):
    for i, j in tir.grid(4, 10):
        B[i, j] = A[i, j]
"""
sch, i, j = start(COPY, "B")
jo, ji = sch.split(j, [None, 4])
print(sch.program)

sch, i, j = start(COPY, "B")
sch.fuse(i, j)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.reorder(j, i)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.loop_partition(j, [8, None])
print(sch.program)

STAGES = """
def f(A: f32[8], B: f32[8]):
    T = tir.alloc(f32[8])
    for i in range(8):
        T[i] = A[i] * 2
    for j in range(8):
        B[j] = T[j] + 1
"""
sch, j = start(STAGES, "B")
sch.merge(*sch.get_loops("T"), j)
print(sch.program)

PAIR = """
def f(A: f32[8], B: f32[8]):
    for i in range(8):
        A[i] = 1
        B[i] = 2
"""
sch, i = start(PAIR, "A")
sch.fission(i, after="A")
print(sch.program)

sch, i, j = start(COPY, "B")
sch.skew(j, by=i)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.reverse(j)
print(sch.program)

sch, i = start(PAIR, "A")
sch.add_unit_loop("B")
print(sch.program)

sch, i, j = start(COPY, "B")
sch.parallel(i)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.vectorize(j)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.unroll(i)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.prefetch(i, "A", ahead=2)
print(sch.program)

sch, i, j = start(COPY, "B")
sch.bind(i, "blockIdx.x")
sch.bind(j, "threadIdx.x")
print(sch.program)

TILE = """
def f(A: f32[8, 4], B: f32[8, 4]):
    T = tir.alloc(f32[8, 4], "shared")
    for i in range(8):
        for j in range(4):
            T[i, j] = A[i, j]
        for k in range(4):
            B[i, k] = T[i, k]
"""
sch, i, j = start(TILE, "T")
sch.pipeline(i, 2)
print(sch.program)

sch, i, j = start(TILE, "T")
sch.tensorize(j, "cp_async_f32")
print(sch.program)

ROWS = """
def f(A: f32[4, 8], S: f32[4]):
    for i in range(4):
        S[i] = tir.sum(A[i, k] for k in range(8))
"""
sch, i, k = start(ROWS, "S")
sch.cache_read("S", "A", "local")
print(sch.program)

sch, i, k = start(ROWS, "S")
sch.cache_write("S", "S", "local")
print(sch.program)

sch, i, j = start(COPY, "B")
sch.reindex("B", [["i", "j"]])
print(sch.program)

WINDOW = """
def f(A: f32[9], B: f32[8]):
    T = tir.alloc(f32[9])
    for i in range(9):
        T[i] = A[i] * 2
    for j in range(8):
        B[j] = T[j] + T[j + 1]
"""
sch, j = start(WINDOW, "B")
sch.compute_at("T", j)
print(sch.program)

sch, j = start(STAGES, "B")
sch.reverse_compute_at("B", sch.get_loops("T")[0])
print(sch.program)

sch, j = start(STAGES, "B")
sch.compute_inline("T")
print(sch.program)

sch, j = start(STAGES, "B")
sch.reverse_compute_inline("B")
print(sch.program)

sch, i, k = start(ROWS, "S")
sch.decompose_reduction("S", i)
print(sch.program)

sch, i, k = start(ROWS, "S")
ko, ki = sch.split(k, [None, 2])
sch.rfactor(ki, 1)
print(sch.program)

LOGSUMEXP = """
def f(A: f32[8], L: f32[()]):
    Top = tir.alloc(f32[()])
    Sum = tir.alloc(f32[()])
    Top[()] = tir.max(A[k] for k in range(8))
    Sum[()] = tir.sum(tir.exp(A[k] - Top[()]) for k in range(8))
    L[()] = Top[()] + tir.log(Sum[()])
"""
sch, k = start(LOGSUMEXP, "Top")
sch.fuse_reductions("Sum", sch.split(k, [None, 4])[0])
print(sch.program)

LOWER = """
def f(A: f32[8, 8], V: f32[8], B: f32[8]):
    for i in range(8):
        B[i] = tir.sum((A[i, k] if k <= i else 0) * V[k] for k in range(8))
"""
sch, i, k = start(LOWER, "B")
sch.skip_neutral(k, assume_finite=["V"])
print(sch.program)

sch, i = start("def f(S: f32[8], X: f32[8]):\n for i in range(8):\n  X[i] = S[i] + (0.0 if i < 5 else -tir.inf)", "X")
sch.rewrite_mask("X", "select", assume_finite=["S"])
print(sch.program)

sch, i, j = start(COPY, "B")
sch.transform_layout("B", lambda i, j: (j // 4, i, j % 4), pad_value=0)
print(sch.program)

sch, j = start(STAGES, "B")
sch.set_scope("T", "local")
print(sch.program)

sch, i, j = start(TILE, "T")
sch.storage_align("T", 0, 0, 8, 1)
print(sch.program)

sch, i, j = start(TILE, "T")
sch.swizzle("T", 32)
print(sch.program)

sch, j = start(WINDOW, "B")
sch.compute_at("T", j)
sch.rolling_buffer("T")
print(sch.program)

sch, i, k = start(ROWS, "S")
sch.pad_einsum("S", [1, 5])
print(sch.program)

BORDER = """
def f(A: f32[6], B: f32[8]):
    for i in range(8):
        B[i] = A[i] if i < 6 else 0
"""
sch, i = start(BORDER, "B")
sch.decompose_padding("B", i)
print(sch.program)

sch, j = start(STAGES, "B")
sch.pad_for_divisibility({("A", 0): 6})
sch.ensure_padding("T", 1)
print(sch.program)

sch, i, j = start(COPY, "B")
jo, ji = sch.split(j, [None, sch.sample_tile(j, default=4)])
if sch.sample_categorical([True, False], name="vectors"):
    sch.vectorize(ji)
print(sch.trace)

WAVE = """
def f(A: f32[4, 4]):
    for i in range(1, 4):
        for j in range(3):
            A[i, j] = A[i - 1, j + 1]
"""
sch, i, j = start(WAVE, "A")
try:
    sch.reorder(j, i)
except tir.ScheduleError as error:
    print(error)

sch, i, j = start(COPY, "B")
sch.vectorize(sch.split(j, [None, 4])[1])
print(sch.trace)
print(sch.trace.to_json(), end="")

other = Schedule(tir.parse(COPY))
Trace.from_json(sch.trace.to_json()).apply(other)
assert other.program == sch.program

print(auto_schedule(tir.parse(STAGES), "c").trace)
