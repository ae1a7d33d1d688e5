"""Steps that factorizations, sweeps, scans and histograms need."""

import pytest
from plain_python import refused, schedule

import tir
from tir.codegen import validate
from tir.schedule import Schedule, Trace

SWEEPS = """
def f(A: f64[N + 2], B: f64[N + 2]):
    for t in range(5):
        for i in range(1, N + 1):
            B[i] = A[i - 1] + A[i + 1]
        for i in range(1, N + 1):
            A[i] = B[i - 1] - B[i + 1]
"""
PRODUCT = """
def f(A: f64[M, K], B: f64[K, 5], C: f64[M, 5]):
    for i, j in tir.grid(M, 5):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
"""
PATHS = """
def f(D: i32[N, N]):
    for k, i, j in tir.grid(N, N, N):
        D[i, j] = tir.minimum(D[i, j], D[i, k] + D[k, j])
"""
EDITS = """
def f(A: i32[N], B: i32[1]):
    D = tir.alloc(i32[N + 1, 4])
    for i, j in tir.grid(N + 1, 4):
        D[i, j] = D[i - 1, j - 1] + D[i, j - 1] + A[i - 1] if i > 0 and j > 0 else i + j
    B[0] = D[N, 3]
"""


def check(sch, text, *sizes):
    """The kernel is right, and the trace repeats the steps, as JSON and as Python."""
    validate(sch.program, tir.parse(text), sizes=list(sizes) or None)
    assert tir.parse(str(sch.program)) == sch.program
    from_json, from_python = schedule(text), schedule(text)
    Trace.from_json(sch.trace.to_json()).apply(from_json)
    exec(str(sch.trace), {"sch": from_python})
    assert from_json.program == from_python.program == sch.program


def names(sch, block):
    return [loop.name for loop in sch.get_loops(block)]


def test_time_tiles():
    sch = schedule(SWEEPS)
    with refused(sch, r"would change the result: .*t=\d"):
        sch.reschedule({"B": lambda t, i: (i // 4, t, 0, i), "A": lambda t, i: (i // 4, t, 1, i)})
    sch.reschedule(
        {
            "B": lambda t, i: (t // 2, (2 * t + i) // 4, t, 0, i),
            "A": lambda t, i: (t // 2, (2 * t + i + 1) // 4, t, 1, i),
        }
    )
    assert names(sch, "A") == ["to", "t_io", "t", "i"]
    sch.vectorize(sch.get_loops("A")[-1])
    check(sch, SWEEPS, {"N": 0}, {"N": 19})


def test_a_loop_that_holds_other_blocks_stays():
    sch = schedule(SWEEPS)
    t, _ = sch.get_loops("B")
    (size,) = tir.sizes("N")
    sch.reschedule({"B": lambda t, i: (i % 2, tir.minimum(size - i, size))})
    assert sch.get_loops("B")[0] == t
    check(sch, SWEEPS, {"N": 7})


def test_an_init_runs_before_the_first_entry_that_its_reduction_uses():
    sch = schedule(PRODUCT)
    sch.reschedule({"C": lambda i, j, k: (i // 2, -k, j, i)})
    assert names(sch, "C_init") == ["io", "j", "i"]
    check(sch, PRODUCT, {"M": 5, "K": 0}, {"M": 3, "K": 4})


def test_a_comparison_gives_a_block_for_each_outcome():
    sch = schedule(PATHS)
    sch.reschedule({"D": lambda k, i, j: (k, i, j >= k, j > k, j)})
    assert [names(sch, block) for block in ("D", "D_1", "D_2")] == [
        list("kij"),
        list("ki"),
        list("kij"),
    ]
    sch.vectorize(sch.get_loops("D_2")[-1])
    check(sch, PATHS, {"N": 1}, {"N": 9})


def test_a_block_that_never_runs_keeps_its_name():
    sch = Schedule(tir.parse(SWEEPS).specialize(N=0))
    sch.reschedule({"B": lambda t, i: (t, 0, i), "A": lambda t, i: (t, 1, i)})
    assert sch.get(sch.get_loops("A")[-1]).extent == 0


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ({"B": lambda t, i: t}, r"block B at \(t=\d, i=\d\) and block B at .* the time \(\d,\)"),
        ({"B": lambda t, i: (t, i), "A": lambda t, i: (t, i)}, "block B .* and block A .* both"),
        ({"B": lambda t, i: (t * i, i)}, r"`t \* i`, which is not affine"),
        ({"B": lambda t, i: (i / 2,)}, "not affine"),
        ({"B": lambda i: i}, r"has the axes \(t, i\), but its time takes 1"),
        ({"B": (0, 1)}, "no function"),
        ({"B": lambda t, i: (i + tir.sizes("Z")[0],)}, "Z, which is not a size"),
        ({"X": lambda i: i}, "no block"),
        ({}, "there is none"),
        ("B", "a dict such as"),
    ],
)
def test_bad_times_are_refused(times, reason):
    sch = schedule(SWEEPS)
    with refused(sch, reason):
        sch.reschedule(times)


def test_absolute_tiles_keep_a_skew():
    text = """
def f(A: f64[12]):
    for t in range(4):
        for i in range(1, 11):
            A[i] = A[i - 1] - A[i + 1]
"""
    sch = schedule(text)
    t, i = sch.get_loops("A")
    sch.skew(i, by=t)
    with refused(sch, "the first factor must be None"):
        sch.split(i, [4, None], absolute=True)
    io, ii = sch.split(i, [None, 4], absolute=True)
    sch.reorder(io, t, ii)
    check(sch, text)


def test_a_partition_at_outer_loops():
    sch = schedule(PATHS)
    k, i, j = sch.get_loops("D")
    with refused(sch, "j is no loop around this one"):
        sch.loop_partition(i, [j, None])
    with refused(sch, r"`k \* i` is not"):
        sch.loop_partition(j, [k * i, None])
    left, _, right = sch.loop_partition(j, [k, 1, None])
    sch.vectorize(right)
    sch.loop_partition(left, [3 - k, None, 2 * i - k])
    check(sch, PATHS, {"N": 1}, {"N": 9})


def test_a_table_for_each_thread():
    text = "def f(X: u8[N], W: i32[N], H: i32[256]):\n for i in range(N):\n  H[X[i]] -= W[i]"
    sch = schedule(text)
    _, lanes = sch.split(sch.get_loops("H")[0], [None, 3])
    partial = sch.rfactor(lanes)
    sch.parallel(lanes)
    assert sch.program.buffers[partial.name].shape == (3, 256)
    check(sch, text, {"N": 0}, {"N": 700})


def test_a_subtraction_is_a_sum_when_a_step_needs_it():
    text = PRODUCT.replace("= tir.sum(A[i, k] * B[k, j] for k in range(K))", "-= A[i, 0] * B[0, j]")
    text = text.replace("i, j in tir.grid(M, 5)", "i, j, k in tir.grid(M, 5, K)").replace("0", "k")
    sch = schedule(text)
    i, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    assert sch.get("C").reducer is None
    sch.vectorize(k)
    assert sch.get("C").reducer == "sum"
    check(sch, text, {"M": 2, "K": 19})
    with refused(sch, "is not `C.i, j. -= term`"):
        sch.as_reduction("C")


def test_folded_storage():
    sch = schedule(EDITS)
    with refused(sch, "would change the result"):
        sch.fold_storage("D", lambda i, j: (j,))
    sch.fold_storage("D", lambda i, j: (i % 2, j))
    assert sch.program.buffers["D"].shape == (2, 4)
    check(sch, EDITS, {"N": 0}, {"N": 6})


def test_a_copy_of_a_running_value_for_each_column():
    text = """
def f(A: f64[N, 5], B: f64[N, 5]):
    for j in range(5):
        s = A[0, j] if N > 0 else 0.0
        for i in range(N):
            s = s * 0.5 + A[i, j]
            B[i, j] = s
"""
    sch = schedule(text)
    j, i = sch.get_loops("B")
    with refused(sch, "would change the result"):
        sch.reorder(i, j)
    with refused(sch, "s carries values into, out of or between the iterations of loop i"):
        sch.privatize("s", i)
    sch.privatize("s", j)
    sch.reorder(i, j)
    sch.vectorize(j)
    check(sch, text, {"N": 4})


def test_a_short_reduction_is_inlined():
    text = """
def f(A: f32[N + 2, 3], B: f32[N]):
    T = tir.alloc(f32[N])
    for i in range(N):
        T[i] = tir.max(A[i + r, s] for r in range(3) for s in range(3) if r != s)
    for i in range(N):
        B[i] = T[i] * T[N - 1 - i]
"""
    sch = schedule(text)
    sch.compute_inline("T")
    assert "T" not in sch.program.buffers
    check(sch, text, {"N": 5})
    sch = schedule(text.replace("r in range(3)", "r in range(N % 3)"))
    with refused(sch, "no reduction of 64 terms or fewer"):
        sch.compute_inline("T")


@pytest.mark.parametrize("scan", ["S[b, i - 1] + A[i]", "tir.maximum(A[i] * i32(b), S[b, i - 1])"])
def test_a_blocked_scan(scan):
    text = f"""
def f(A: i32[N], S: i32[2, N]):
    for b in range(2):
        for i in range(1, N):
            S[b, i] = {scan}
"""
    sch = schedule(text)
    totals, carries, parts = sch.blocked_scan(sch.get_loops("S")[1], 4)
    sch.parallel(totals)
    sch.parallel(parts)
    with refused(sch, "would change the result"):
        sch.parallel(carries)
    check(sch, text, *({"N": size} for size in (0, 1, 4, 5, 6, 14)))


@pytest.mark.parametrize("store", ["S[i - 1] * 2 + A[i]", "S[i - 1] + S[i - 2]", "S[i - 1] - A[i]"])
def test_another_recurrence_is_no_scan(store):
    sch = schedule(f"def f(A: i32[9], S: i32[9]):\n for i in range(2, 9):\n  S[i] = {store}")
    with refused(sch, "is no scan"):
        sch.blocked_scan(sch.get_loops("S")[0], 4)


def test_an_equality_in_a_time_is_not_silently_false():
    with refused(sch := schedule(PATHS), "`==` and `!=` compare how two indices are written"):
        sch.reschedule({"D": lambda k, i, j: (k, i, j == k, j)})
