"""What the schedule fuzzer has found, cut down."""

import shutil

import pytest
from counterexamples import replay
from enumerated_flows import assert_flows_agree
from plain_python import check_program, check_schedule, refused, schedule
from schedule_fuzzer import recording_refusals

import tir
from tir.codegen import validate
from tir.codegen.passes.storage import plan_storage
from tir.schedule import auto_schedule

COPY = """
def f(A: i32[N, 4], B: i32[N, 4]):
    for i, j in tir.grid(N, 4):
        B[i, j] = A[i, j]
"""
FOUND = {
    "a read that only a guard outside isl may keep from an unwritten element": (
        """
def f(A: i32[N], B: i32[N, N]):
    T = tir.alloc(i32[N])
    for j in range(N):
        T[j] = A[j]
        for k in range(N):
            B[j, k] = T[k] if k * j < 6 else 1
""",
        'sch.unroll(sch.split(sch.get_loops("B")[1], [None, 2])[1])',
    ),
    "a copy for a loop whose bound is the least of a size and data": (
        """
def f(A: i32[N], Stop: i32[1], S: i32[1]):
    S[0] = tir.sum(A[k] for k in range(tir.minimum(Stop[0], N)))
""",
        'sch.split(sch.get_loops(sch.cache_read("S", "A", "local"))[0], [None, 2])',
    ),
    "reversing a loop around a guarded reduction over a range from data": (
        """
def f(A: i32[N], S: i32[N]):
    for i in range(N):
        if A[i] > 0:
            S[i] = tir.sum(A[k] for k in range(tir.minimum(A[i], N)))
""",
        'sch.reverse(sch.get_loops("S")[0])',
    ),
    "a prefetch of a temporary with aligned rows": (
        (
            "def f(A: i32[N, 2, 3], B: i32[N, 2, 3]):\n for i, j, k in tir.grid(N, 2, 3):\n  B[i,"
            " j, k] = A[i, j, k]"
        ),
        (
            'sch.storage_align(sch.cache_read("B", "A"), 0, 0, 8, 1);'
            ' sch.prefetch(sch.get_loops("B")[0], "A_global")'
        ),
    ),
    "a prefetch past the end of an array on the stack": (
        COPY.replace("N", "4").replace("):\n", ", Z: i32[N]):\n", 1),
        'sch.prefetch(sch.get_loops("B")[0], sch.cache_read("B", "A").name, 2)',
    ),
    "a copy for a block that is computed again and again": (
        """
def f(A: i32[N], B: i32[3]):
    T = tir.alloc(i32[N])
    for j in range(N):
        T[j] = A[j] + 1
    for i in range(3):
        B[i] = tir.sum(T[k] for k in range(N))
""",
        'sch.compute_at("T", sch.get_loops("B")[0]); sch.pad_einsum("T", [4])',
    ),
    "one lane reads a temporary of one element": (
        """
def f(A: i32[4], B: i32[4], Z: i32[N]):
    T = tir.alloc(i32[4])
    for i in range(4):
        T[i] = A[i]
        for j in range(4):
            if j == i:
                B[j] = T[j]
""",
        'sch.vectorize(sch.get_loops("B")[1])',
    ),
    "an argument of one element, read by one lane": (
        "def f(A: i32[1], B: i32[N]):\n for i in range(N):\n  B[i] = A[i - 2] if i == 2 else 5",
        'sch.vectorize(sch.get_loops("B")[0])',
    ),
    "a padded copy whose real part moves with an outer loop": (
        """
def f(A: i32[N + 2], B: i32[N]):
    for i in range(N):
        B[i] = tir.sum(A[i + k] for k in range(3))
        B[i] = B[i] * B[i // 2]
""",
        'sch.pad_einsum("B", [1, 4]); sch.split(sch.get_loops("B")[0], [None, 2])',
    ),
    "an init's loop, cut where only a reduction loop says that it is not empty": (
        """
def f(A: f32[N], B: f32[N]):
    for j in range(N):
        B[j] = tir.sum(A[k] for k in range(N))
""",
        'j, k = sch.get_loops("B"); sch.reorder(k, j); sch.loop_partition(j, [1, None])',
    ),
    "a masked vector that starts before its array": (
        """
def f(A: f32[N], B: f32[N], C: f32[8]):
    T = tir.alloc(f32[8])
    for i in range(8):
        T[i] = i
    for i in range(8):
        C[i] = T[i - 3] if i >= 3 else 0
""",
        'sch.vectorize(sch.get_loops("C")[0])',
    ),
    "a reduction loop that a skew cancels from its axis": (
        """
def f(A: i32[N], B: i32[N]):
    for i in range(N):
        B[i] = tir.sum(A[i] + k for k in range(3))
""",
        'ko, ki = sch.split(sch.get_loops("B")[1], [3, 1]); sch.skew(ki, ko)',
    ),
    "a scalar for each lane, whose index is not plainly 0": (
        """
def f(A: i32[N], B: i32[N]):
    T = tir.alloc(i32[N + 1])
    for i in range(N):
        if i % 2 == 0:
            T[i + i % 2] = A[i]
            B[i] = T[i] + 1
""",
        'sch.vectorize(sch.get_loops("B")[0])',
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_a_finding(name):
    text, steps = FOUND[name]
    original = (sch := schedule(text)).program
    exec(steps, {"sch": sch})
    check_schedule(sch, text, [{"N": 9}, {"N": 0}])
    validate(sch.program, original, sizes=[{"N": 5}], sanitize=True)


def test_an_update_that_nothing_reads_keeps_its_first_value():
    sch = schedule("""
def f(A: i32[4]):
    T = tir.alloc(i32[8])
    for i in range(8):
        T[i] = A[0]
    for i in range(4):
        T[i] += T[i + 4]
""")
    with refused(sch, r"updates T\[\d\], which nothing has written"):
        sch.compute_at("T", sch.get_loops("T_1")[0])


def test_a_reduction_does_not_join_a_buffer_that_another_reducer_updates():
    sch = schedule("""
def f(A: i32[4, 4], B: i32[4]):
    T = tir.alloc(i32[4])
    for i in range(4):
        T[i] = tir.max(A[i, k] for k in range(4))
        B[i] = T[i]
    for i in range(4):
        B[i] += 1
""")
    with refused(sch, "block B_1 updates B with another reducer"):
        sch.reverse_compute_inline("B")


def test_isl_finds_the_sources_of_a_ring_with_remainders():
    sch = schedule("""
def f(A: i32[3], B: i32[8]):
    for i in range(8):
        B[i] = tir.min(A[i % 3] + A[k % 3] for k in range(8))
""")
    sch.compute_at(sch.cache_read("B", "A", "local"), sch.get_loops("B")[1])
    original = sch.program
    sch.rolling_buffer("A_local")
    validate(sch.program, original)


def test_an_execution_that_only_data_could_make_is_said_to_be_assumed():
    sch = schedule("""
def f(Count: i32[6], A: f32[N], B: f32[2]):
    for i in range(6):
        for j in range(Count[i]):
            for n in range(j + 1):
                B[(n + j) % 2] = tir.sum(A[k] for k in range(N))
""")
    i, j, n, k = sch.get_loops("B")
    sch.skew(k, i, 2)
    sch.skew(n, i)
    with refused(sch, "assumes the worst"):
        sch.reorder(k, j)


def test_padding_that_only_data_reads_must_be_written_too():
    sch = schedule("""
def f(A: i32[10], B: i32[10]):
    T = tir.alloc(i32[10])
    for i in range(10):
        T[i] = A[i] + 1
    for i in range(10):
        B[i] = T[i] if A[i] > 0 else 0
""")
    sch.split(sch.get_loops("T")[0], [None, 2])
    with refused(sch, "whether an element of T is read before it is written"):
        sch.pad_for_divisibility({("B", 0): 4})


def test_the_last_write_is_found_under_a_guard_with_a_remainder():
    text = """
def f(A: i32[N], B: i32[N + 2, N + 2]):
    for i, j in tir.grid(N, N):
        B[j + 2, i] = tir.sum(A[j] for k in range(N) if k % 2 == 0) + 1
    for i, n in tir.grid(N, 2):
        B[i, i] = tir.maximum(B[i, i], A[i])
        B[i, i] = tir.min(A[k] for k in range(N))
"""
    sch = schedule(text)
    _, j, k = sch.get_loops("B_sum")
    sch.split(j, [None, 4])
    sch.pad_einsum("B_sum", [1, 1, 4])
    sch.reverse_compute_at("B", k)
    check_schedule(sch, text, [{"N": 5}, {"N": 9}])


def test_each_of_several_reads_with_remainders_finds_its_last_write():
    text = """
def f(A: f32[7, N + 2], B: f32[7, N + 2]):
    for i, j in tir.grid(5, N):
        B[i, j] = tir.min(
            A[i + 1, k] + A[i // 2 * 2, k] + A[i // 2 * 2, N - 1 - j]
            for k in range(j + 1) for r in range(N) if i >= 1
        )
"""
    sch = schedule(text)
    copy = sch.cache_read("B", "A", "local")
    sch.compute_at(copy, sch.get_loops("B")[0])
    sch.rolling_buffer(copy.name)
    assert sch.program.buffers[copy.name].shape[0] == 3
    validate(sch.program, tir.parse(text), sizes=[{"N": 1}, {"N": 4}])


@pytest.mark.parametrize("axis", ["blockIdx.x", "threadIdx.x"])
def test_a_bound_loop_with_a_pipeline(axis):
    text = (
        "def f(A: i32[6, 4], B: i32[6, 4]):\n for i, j in tir.grid(6, 4):\n  B[i, j] = A[i, 3 - j]"
    )
    sch = schedule(text)
    i, _ = sch.get_loops("B")
    sch.compute_at(sch.cache_read("B", "A", "shared"), i)
    sch.pipeline(i, 2)
    with refused(sch, "has a pipeline, so it must be serial"):
        sch.bind(i, axis)


def test_a_barrier_and_a_bound_from_data_in_a_loop_whose_range_differs_among_threads():
    text = """
def f(A: i32[5, 4], Stop: i32[5], B: i32[5, 5]):
    T = tir.alloc(i32[4])
    for i in range(5):
        for j in range(i + 1):
            for k in range(4):
                T[k] = A[j, k] + i
            B[i, j] = tir.sum(T[k] for k in range(tir.minimum(Stop[i - j], 4)))
"""
    sch = schedule(text)
    i, _, k = sch.get_loops("T")
    sch.bind(i, "threadIdx.x")
    sch.bind(k, "threadIdx.y")
    validate(sch.program, tir.parse(text), "cuda:sm_80", emulate=True)


def test_a_guard_of_many_alternatives_is_built():
    text = """
def f(A: i32[M + 2, M + 2], B: i32[M, M]):
    for i, j in tir.grid(M, M):
        B[i, j] = tir.max(
            0 if k != i + 1 else A[i, k] + A[j, k + 1] + A[k + 2, j] for k in range(M)
        )
"""
    sch = schedule(text)
    _, j, k = sch.get_loops("B")
    sch.compute_at(sch.cache_read("B", "A", "local"), k, True)
    sch.pad_for_divisibility([[["A_local", 0], 8]])
    sch.split(j, [None, 2])
    check_schedule(sch, text, [{"M": 5}])


def test_a_temporary_with_two_reducers_is_parted():
    text = """
def f(A: i32[3, 4], B: i32[3], C: i32[3]):
    T = tir.alloc(i32[3])
    for i in range(3):
        T[i] = tir.max(A[i, k] for k in range(4))
        B[i] = T[i]
    for i in range(3):
        T[i] = tir.sum(A[i, k] for k in range(4))
        C[i] = T[i]
"""
    sch = schedule(text)
    sch.privatize("T", sch.get_loops("B")[0])
    check_schedule(sch, text)


@pytest.mark.skipif(not shutil.which("clang"), reason="there is no clang")
def test_clang_moves_no_strided_load_above_its_store(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    monkeypatch.setattr("tir.codegen.functions.MOST_IN_ONE_FUNCTION", 0)
    text = """
def f(A: f32[8, 8], V: f32[8, 3], Out: f32[8, 3]):
    X = tir.alloc(f32[8, 8])
    E = tir.alloc(f32[8, 8])
    Top = tir.alloc(f32[8])
    Sum = tir.alloc(f32[8])
    for i, k in tir.grid(8, 8):
        X[i, k] = A[i, k] / 2
    for i in range(8):
        Top[i] = tir.max(X[i, k] for k in range(8))
    for i in range(8):
        for k in range(8):
            E[i, k] = tir.exp2((X[i, k] - Top[i]) / 2)
        Sum[i] = tir.sum(E[i, k] for k in range(8))
    for i, d in tir.grid(8, 3):
        Out[i, d] = tir.sum(E[i, k] * V[k, d] for k in range(8))
"""
    sch = schedule(text)
    i, k = sch.get_loops("Top")
    io, ii = sch.split(i, [None, 2])
    sch.reorder(k, ii)
    sch.fuse_reductions("Out", k)
    sch.fuse_reductions("Sum", k)
    sch.compute_at("X", k, whole_tiles=True)
    sch.decompose_reduction("Top", io)
    sch.reorder(k, io)
    validate(sch.program, tir.parse(text))


def test_gcc_widens_eight_bytes_under_a_mask():
    text = """
def f(A: u8[11, 17], B: i64[17]):
    for j in range(17):
        B[j] = tir.max((A[k, j] if j <= k else -1) for k in range(11))
"""
    sch = schedule(text)
    j, k = sch.get_loops("B")
    sch.unroll(k)
    sch.vectorize(j)
    check_schedule(sch, text)


def test_the_rules_go_on_where_the_scheduler_of_isl_gives_up():
    text = """
def f(B: u16[M + 2, 5]):
    for i, j in tir.grid(5, 5):
        B[1, j] = B[(i - 7) // 3 % 2, i] + B[0, i]
"""
    check_schedule(auto_schedule(tir.parse(text)), text, [{"M": 1}])


def test_a_tile_whose_full_version_does_nothing():
    text = """
def f(A: u32[4, 15], B: i32[15]):
    for j in range(15):
        B[j] = tir.sum(A[k, j] + 1 for k in range(3, 4) if j >= 14)
"""
    sch = schedule(text)
    j, k = sch.get_loops("B")
    tiles, lanes = sch.split(j, [None, 4])
    sch.reorder(tiles, k, lanes)
    sch.vectorize(lanes)
    check_schedule(sch, text)


def test_last_writes_are_found_where_the_search_of_isl_fails():
    sch = schedule("""
def f(A: f16[8, 10]):
    T = tir.alloc(f16[8, 10])
    for i, j in tir.grid(8, 10):
        T[i, j] = A[i, j]
    for i in range(6):
        for j in range(i, 6):
            T[j, i % 2] = T[i, (i + 1) % 2] + tir.argmax(T[(j + i) % 2, k] + 1 for k in range(8))
""")
    i, j, k = sch.get_loops("T_terms")
    jo, ji = sch.split(j, [None, 2])
    sch.skew(k, i, 2)
    sch.split(jo, [None, 2])
    assert assert_flows_agree(sch.program, {})


def test_the_storage_of_a_temporary_with_strided_writers_is_planned_in_time():
    sch = schedule("""
def f(A: i32[7, M + 2]):
    T = tir.alloc(i32[7, M + 2, 7])
    for j, l, i in tir.grid(M + 2, 7, 7):
        T[i, j, l] = A[l, j]
    for i, j in tir.grid(M, 5):
        T[j, i, j // 2] += A[j, i]
    for i, j in tir.grid(M, 5):
        T[j + 1, i + 2, j] = T[j, 1, j + 1] + A[j, 0]
""")
    j, *inner = sch.get_loops("T")
    for loops in (j, sch.fuse(*inner)), sch.get_loops("T_1"), sch.get_loops("T_2"):
        sch.split(sch.fuse(*loops), [None, 4, 256])
    (storage,) = plan_storage(sch.program)[None]
    assert storage.extents[::2] == (7, 7)


def test_the_interpreter_multiplies_in_the_order_written():
    text = """
def f(A: f32[3], B: f32[1]):
    B[0] = tir.prod(A[r] for k in range(9) for r in range(3))
"""
    check_program(text, A=[1e10, 0, 1e10])


def test_the_rules_go_on_where_isl_makes_vast_factors():
    text = """
def f(A: f32[N, 3], B: f32[M, 3], T: f32[N]):
    for i in range(N):
        T[i] = tir.sum(A[i, 2 - r] * 2 + B[k, r] for k in range(M) for r in range(3))
"""
    program = tir.parse(text)
    sch = auto_schedule(program, "c:x86-64-v3")
    validate(sch.program, program, sizes=[{"M": 40, "N": 7}])


def test_the_rules_go_on_where_the_parts_of_a_long_sum_make_vast_factors(monkeypatch):
    monkeypatch.setattr("tir.analysis.limits._seconds_for", lambda _: 1.5)
    program = tir.parse("""
def f(A: bf16[7, N + 2], B: bf16[7, N + 2, 7], T: f32[7, N + 2]):
    for i, j in tir.grid(7, N + 2):
        T[i, j] = tir.sum(A[6 - i, k] + A[r, j] - B[r, k, i] for k in range(N) for r in range(5))
""")
    sch = auto_schedule(program, "c:x86-64-v4")
    assert "vectorize" in str(sch.trace)


def test_the_last_write_of_a_ring_is_found_in_tiled_loops():
    sch = schedule("""
def f(A: f32[15, N + 2], B: f32[15, N + 2]):
    for i in range(1, 13):
        for j in range(1, N):
            B[i, j] = A[i + 1, j] + A[i + 2, j] + A[i + 2, j + 1]
""")
    sch.compute_at(sch.cache_read("B", "A", "local"), sch.get_loops("B")[1])
    sch.rolling_buffer("A_local")
    sch.reschedule({"A_local": lambda row, j: (row // 2, j // 3, row, 0, j)})
    assert assert_flows_agree(sch.program, {"N": 9}) == 2


def copied_again_in_each_iteration(*scopes):
    text = """
def f(A: f32[4], B: f32[2]):
    for i in range(2):
        B[i] += A[0]
"""
    sch, reader = schedule(text), "B"
    (i,) = sch.get_loops("B")
    for scope in scopes:
        sch.cache_read(reader, "A", scope)
        sch.compute_at(reader := f"A_{scope}", i)
    return text, sch, i


def test_copies_that_run_again_in_each_iteration_are_privatized():
    text, sch, i = copied_again_in_each_iteration("local", "shared")
    sch.privatize("A_shared", i)
    assert sch.program.buffers["A_shared"].shape == (2, 4)
    check_schedule(sch, text)


def test_the_refusal_for_runs_that_would_differ_replays():
    _, sch, i = copied_again_in_each_iteration("local", "shared", "global")
    refusals = []
    with recording_refusals(refusals), pytest.raises(tir.ScheduleError, match="runs of one"):
        sch.privatize("A_global", i)
    ((fault, arguments),) = refusals
    assert replay(fault, **arguments)


def test_a_sum_in_parts_keeps_its_columns_where_another_read_then_seems_larger():
    program = tir.parse("""
def f(A: f32[M, M], X: f32[N], B: f32[M, M]):
    for i, j in tir.grid(M, M):
        B[j, i] = tir.sum(A[j, i] if i >= 1 else X[k] for k in range(N))
""")
    sch = auto_schedule(program, "cuda:sm_80")
    validate(sch.program, program, "cuda:sm_80", [{"M": 3, "N": 5}], emulate=True)


def test_flows_with_empty_parts_do_not_crash_isl():
    start = "tir.maximum(1, t * 2 - 3)"
    i, end = f"({start} + io * 4 + ii)", "tir.minimum(M, t * 2 + 2)"
    columns = f"for s in range(tir.maximum(t * 2, {i}), tir.minimum(t * 2 + 2, {i} + 4))"
    program = tir.parse(f"""
def f(A: f64[M + 2, 6], B: f64[6]):
    T = tir.alloc(f64[M - 1, 4])
    for t in range(M // 2 + 2):
        for io, ii in tir.grid(({end} - {start} + 3) // 4, 4):
            {columns}:
                if {i} < {end}:
                    T[{i} - 1, s - {i}] = 0
                for k in range(2 * {i}, M + 2 * {i}):
                    if {i} < {end}:
                        T[{i} - 1, s - {i}] += A[{i}, s - {i}]
            {columns}:
                if {i} < {end}:
                    B[s - {i}] += T[{i} - 1, s - {i}]
""")
    assert assert_flows_agree(program, {"M": 6}) == 2


def test_a_write_in_just_one_iteration_is_the_source_of_a_read_in_just_one():
    sch = schedule("""
def f(A: i32[6], C: i32[6]):
    T = tir.alloc(i32[1])
    for i in range(6):
        if i == 3:
            T[0] = A[i]
        if i < 3:
            T[0] = A[i] * 2
        if i == 5:
            C[i] = T[0]
""")
    original, (i,) = sch.program, sch.get_loops("C")
    with refused(sch, r"block T at \(i=3\) writes T\[0\]"):
        sch.fission(i, "T")
    sch.compute_at("T", i)
    validate(sch.program, original)


def test_the_rules_take_a_histogram_in_a_loop_that_never_runs():
    program = tir.parse("""
def f(A: f32[N], Index: i32[3], B: f32[3, 7]):
    for i in range(1, 1):
        for j, l in tir.grid(N, N):
            B[i, Index[l % 3]] += A[j] * A[l] + A[j] * 2 + A[l] * 3 + A[j] * A[j]
""")
    validate(auto_schedule(program).program, program, sizes=[{"N": 4}])
