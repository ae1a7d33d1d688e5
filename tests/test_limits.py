import functools
import itertools
import time

import numpy as np
import pytest
from plain_python import MATMUL, assert_runs_as, check_program, check_schedule, refused, schedule

import tir
from tir.analysis import formula, limits
from tir.analysis.formula import isl
from tir.analysis.limits import proof_budget
from tir.codegen import build
from tir.codegen.passes import storage
from tir.ir.arith import simplify
from tir.ir.expr import Var, op, select
from tir.ir.tree import substitute
from tir.schedule import auto_schedule, rules

HEAD = "def f(A: f32[600], B: f32[8]):\n for i in range(8):\n  "
CROWD = HEAD + "B[i] = A[i] - B[i]\n  " * 40
OVER = "operations of isl, which is the limit"


def allow(monkeypatch, operations):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", operations)
    monkeypatch.setattr(limits, "OPERATIONS_PER_LOOP", 0)
    monkeypatch.setattr(limits, "STEPS_IN_A_PROGRAM", 1)


def nest(depth):
    return (
        f"def f(A: f32[1]):\n for {', '.join(f'i{at}' for at in range(depth))} in"
        f" tir.grid({'1, ' * depth}):\n  A[i0] = 2"
    )


def test_a_long_chain_of_elif():
    arms = "".join(f"  elif A[i] == {k} / 8:\n   B[i] = {k}\n" for k in range(40))
    check_program(HEAD + "if i == 0:\n   B[i] = -1\n" + arms)


def test_the_deepest_nest():
    check_program(nest(48))
    with refused(sch := schedule(nest(48)), "nested more than 48 deep"):
        sch.add_unit_loop("A")


TOO_MUCH = {
    "loops": (nest(49), "nested more than 48 deep"),
    "many loops": (nest(3000), "nested more than 48 deep"),
    "blocks": (HEAD + "B[i] = 1\n  " * 20_001, "more than 20,?000 blocks"),
    **{
        f"{count} terms": (HEAD + "B[i] = A[i]" + " + A[i]" * count, "500 deep")
        for count in (501, 900, 50_000)
    },
    "signs": (HEAD + "B[i] = " + "-" * 50_000 + "i", "500 deep"),
    "names": (HEAD + "x = i\n  " + "x = x + 1\n  " * 600, "nests more than 500 deep"),
    "doubling": (HEAD + "x = i\n  " + "x = x + x\n  " * 60, "more than 10,000 parts"),
    "brackets": (HEAD + "x = i\n  " + "x = i - x\n  " * 250, "brackets more than 150 deep"),
    "cases": (
        HEAD + "B[i] = A[" + " + ".join(f"abs(i - {k})" for k in range(30)) + "]",
        "more than 128 cases",
    ),
    "reductions": (
        HEAD + "B[i] = " + "tir.sum(" * 22 + "1" + " for k in range(1))" * 22,
        "reductions are nested more than 5 deep",
    ),
    "unrolling": (
        "def f(A: f32[1]):\n for i in tir.unrolled(2**32):\n  A[0] += 1",
        "past the limit of 4096",
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_text_past_a_limit(name):
    text, message = TOO_MUCH[name]
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse(text)


def test_a_helper_that_never_ends():
    def again(x):
        return again(x)

    with pytest.raises(tir.ProgramError, match="a helper function calls itself"):

        @tir.program
        def f(A: tir.f32[1]):
            A[0] = again(A[0])


@pytest.mark.parametrize(
    ("grow", "message"), [(lambda x: x + 1, "500 deep"), (lambda x: x * x, "10,000 parts")]
)
def test_builder_and_layouts(grow, message):
    def grown(value):
        for _ in range(3000):
            value = grow(value)
        return value

    builder = tir.Builder("f")
    A = builder.arg("A", tir.f32[1])
    for use in (
        lambda: builder.store(A[0], grown(A[0])),
        lambda: builder.let("x", grown(A[0])),
        lambda: builder.when(grown(A[0]) > 0),
        lambda: builder.reduce(A[0], "sum", lambda k: grown(A[k]), k=1),
    ):
        with pytest.raises(tir.ProgramError, match=message):
            use()
    with refused(sch := schedule(nest(1).replace("i0 in", "i0, in")), message):
        sch.transform_layout("A", lambda i: grown(i))


def test_unrolled_loops_multiply():
    sch = schedule(MATMUL.replace("M", "64").replace("N", "65"))
    i, j, _ = sch.get_loops("C")
    sch.unroll(i)
    with refused(sch, "4160 copies of loop j's body, past the limit of 4096"):
        sch.unroll(j)


def test_isl_runs_out_in_parsing_steps_and_building(monkeypatch):
    text = "def f(A: f32[{0}]):\n for i in range({0}):\n  A[i * 7 % {0}] += A[i * 7 % {0}]"
    sch, guarded = schedule(text.format(1009)), schedule(text.format(1019))
    guarded.split(*guarded.get_loops("A"), [None, 8])  # lowering asks isl about the guard
    allow(monkeypatch, 5)
    with pytest.raises(tir.ProgramError, match=OVER):
        tir.parse(text.format(1013))
    with refused(sch, OVER):
        sch.parallel(*sch.get_loops("A"))
    for target in ("c", "cuda:sm_80"):
        formula._with_test.cache_clear()  # or parsing would have left all the answers
        with pytest.raises(tir.BuildError, match=OVER):
            build(guarded.program, target)
    monkeypatch.undo()
    sch.parallel(*sch.get_loops("A"))
    check_schedule(sch, text.format(1009))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "B[i] = A[(i * 7 % 5 + i // 3) % 4]",
            r"block B, which has 3 of // and %, .* an index of A, `\(i \* 7 % 5 .*; loop",
        ),
        ("if i % 3 == 1 or i < 2:\n   B[i] = A[i]", "1 of // and % and 1 of minimum.* in a guard"),
        ("B[i] = A[i] - B[i]\n  " * 9, "Loop i holds 9 blocks that touch B.*several loops"),
        ("B[i] = A[i]", "No index or guard stands out"),
    ],
)
def test_the_limit_names_what_is_hard(monkeypatch, body, cause):
    other_nest = "\n for j in range(8):\n  A[j] = A[(j * 3 % 7 + j // 2 + j // 5) % 6]"
    sch = schedule(HEAD + body + other_nest)
    allow(monkeypatch, 20)
    with refused(sch, f"{OVER}.*{cause}"):
        sch.parallel(*sch.get_loops("B"))


def test_the_interpreter_does_without_its_proof(monkeypatch):
    program = tir.parse(CROWD)
    allow(monkeypatch, 50_000)
    assert_runs_as(lambda *args: tir.interpret(program, *args), CROWD, B=np.arange(8))


@pytest.mark.parametrize(
    ("ask", "answer"),
    [
        (lambda a, b: a.subtract(b).is_empty(), True),
        (lambda a, b: a.is_subset(b), True),
        (lambda a, b: b.is_subset(a), False),
        (lambda a, b: a.is_disjoint(b), False),
        (lambda a, b: a.sample_point().is_void(), False),
        (lambda a, b: isl.Val(str(10**30)).to_python(), 10**30),
    ],
)
def test_wherever_isl_runs_out_no_answer_is_wrong(monkeypatch, ask, answer):
    for operations in itertools.count(1):
        a, b = (
            isl.Set("{[i, j]: 0 <= i, j < 99 and (3i + 5j) % 7 = 2}"),
            isl.Set("{[i, j]: (3i + 5j) % 7 <= 2}"),
        )
        allow(monkeypatch, operations)
        answers = []
        try:
            with proof_budget(tir.ProgramError):
                answers.append(ask(a, b))
            break
        except tir.ProgramError as error:
            assert OVER in str(error) and answers in ([], [answer])
    assert operations > 1 and answers == [answer]


def test_an_inner_budget_neither_renews_nor_lifts_the_outer(monkeypatch):
    allow(monkeypatch, 1000)
    with pytest.raises(tir.BuildError, match=OVER), proof_budget(tir.BuildError):
        for _ in range(1000):
            with proof_budget(tir.ScheduleError):
                isl.Set("{[i]: i > 0}")
    assert not isl.Set("{[i]: i > 0}").is_empty()


def slow_search():
    """It takes seconds, in one call and in fewer operations than a step may use."""
    values = isl.Set("""[n, a, r] -> { [x] : a >= 0 and 0 <= r <= 89 and exists (e, f :
        x < n and 0 <= e <= 127 and 6553e >= x - 6552 - 838784a and 18f >= 2304a - r + 18e
        and -364 <= 6570f - 2176a + 365r - x - 17e <= 0) }""")
    return values.dim_max(0)


def test_a_slow_call_of_isl_is_cut_short_and_later_proofs_go_on(monkeypatch):
    monkeypatch.setattr(limits, "_seconds_for", lambda _: 0.02)
    with (
        pytest.raises(tir.ScheduleError, match="seconds of isl, which is the limit") as refusal,
        proof_budget(tir.ScheduleError),
    ):
        slow_search()
    assert "operations" not in str(refusal.value)
    monkeypatch.undo()
    check_program(HEAD + "B[i] = A[i * 7 % 5]")


def test_optional_work_that_is_slow_leaves_the_budget_around_it(monkeypatch):
    with proof_budget(tir.ScheduleError):
        monkeypatch.setattr(limits, "_seconds_for", lambda _: 0.02)
        assert limits.if_affordable(slow_search, shares=1000) is None
        assert not isl.Set("{[i]: i > 0}").is_empty()


def test_time_spent_waiting_does_not_count(monkeypatch):
    monkeypatch.setattr(limits, "_seconds_for", lambda _: 0.05)
    with proof_budget(tir.ScheduleError):
        time.sleep(0.1)
        assert not isl.Set("{[i]: i > 0}").is_empty()


def test_inlining_stops_doubling():
    lines = "".join(
        f" T{k + 1} = tir.alloc(f32[1])\n T{k + 1}[0] = T{k}[0] - T{k}[0]\n" for k in range(14)
    )
    sch = schedule(f"def f(T0: f32[1]):\n{lines} T0[0] = T14[0]")
    with pytest.raises(tir.ScheduleError, match="more than 10,000 parts"):
        for k in range(1, 15):
            sch.compute_inline(f"T{k}")


def test_steps_stop_adding_blocks(monkeypatch):
    monkeypatch.setattr("tir.analysis.structure.MOST_BLOCKS", 100)
    sch = schedule(HEAD + "B[i] = 1\n  " * 2)
    with pytest.raises(tir.ScheduleError, match="more than 100 blocks"):
        sch.loop_partition(sch.split(sch.get_loops("B")[0], [None, 64])[1], [1] * 64)


def test_rules_give_up_on_a_nest(monkeypatch):
    program, spent = tir.parse(CROWD.replace("8", "9")), []
    allow(monkeypatch, 20_000)
    vectorize = rules.cpu.loops.vectorize_block
    monkeypatch.setattr(
        rules.cpu.loops,
        "vectorize_block",
        lambda *args: (spent.append(limits._is_spent()), vectorize(*args)),
    )
    assert auto_schedule(program).program == program
    assert spent.count(False) == 1


def test_a_fault_inside_isl_is_a_refusal_and_any_other_is_not_hidden():
    with (
        pytest.raises(tir.ScheduleError, match="isl cannot solve"),
        limits.proof_budget(tir.ScheduleError),
    ):
        raise limits.isl.Error(
            "compute_flow failed: affine expression involves some of the domain dimensions"
        )
    with pytest.raises(limits.isl.Error), limits.proof_budget(tir.ScheduleError):
        raise limits.isl.Error("spaces don't match")


def test_a_temporary_that_is_too_hard_to_shrink_stays_whole(monkeypatch):
    sch = schedule("""
def f(A: f32[900, 900], B: f32[900, 900]):
    T = tir.alloc(f32[900, 900])
    for i in range(900):
        for j in range(900):
            T[i, j] = A[i, j] + 1
        for j in range(900):
            B[i, j] = T[i, 899 - j]
""")
    assert build(sch.program).scratch_bytes() < 4000
    monkeypatch.setattr(limits, "MOST_OPTIONAL_OPERATIONS", 10)
    kernel, a = build(sch.program), np.arange(900**2, dtype=np.float32).reshape(900, 900)
    assert kernel.scratch_bytes() == a.nbytes
    np.testing.assert_array_equal(kernel(a), a[:, ::-1] + 1)


def test_a_tile_whose_exact_region_is_too_hard_to_find_still_fits_in_shared_memory():
    text = """
def f(A: f32[N + 2, N + 2], B: f32[N, N + 2], S: u64[N + 2], C: f32[N + 2, N + 2]):
    for i, j in tir.grid(N + 2, N + 2):
        C[i, j] = tir.min(
            A[k + 2, i] if A[i, j] > 0 else S[j] - B[k, j] for k in range(N) if k != i + 1
        )
"""
    sch = auto_schedule(tir.parse(text), "cuda:sm_80")
    assert any(buffer.scope == "shared" for buffer in sch.program.temporaries)
    assert_runs_as(build(sch.program, "cuda:sm_80", emulate=True), text, [{"N": 19}])


def test_the_cases_of_an_index_do_not_multiply():
    """`reschedule` writes such indices when it is applied to its own result."""
    i, j, k = map(Var, "ijk")
    start = select(op("and", op("==", i, 0), op("==", j, -1)), 2, i * 4)
    tile = select(op("and", op("==", start + k * 2, 2), op("==", k - j, 1)), 0, i)
    index = op("maximum", tile * 2, start + k) - select(op("==", tile + k, j), start, tile)
    function = formula.affine(index)
    assert sum(where.n_basic_set() for where, _ in function.get_pieces()) < 100
    for point in itertools.product(range(-1, 3), repeat=3):
        there = function.intersect_params(formula.all_hold(formula.equal("ijk", point)))
        value = simplify(substitute(index, dict(zip("ijk", point, strict=True))))
        assert there.min_val().to_python() == there.max_val().to_python() == value


def test_a_rough_window_is_found_where_the_hull_has_no_bounds(monkeypatch):
    text = """
def f(A: f32[M + 2], B: f32[M + 2]):
    T = tir.alloc(f32[M + 2, 7])
    for i, j in tir.grid(M + 2, 7):
        T[i, j] = A[M + 1 - i]
    for i in range(M):
        B[i] = tir.max(T[k, 0] + T[k, 1] + T[i + 1, 0] + T[i, 0] for k in range(M))
"""
    sch = schedule(text)
    sch.compute_at(sch.cache_read("B", "T", "local"), sch.fuse(*sch.get_loops("B")))
    roughly = functools.partial(storage.stored_windows, roughly=True)
    monkeypatch.setattr(storage, "stored_windows", roughly)
    assert_runs_as(build(sch.program), text, [{"M": 1}, {"M": 6}])


@pytest.mark.parametrize("is_parallel", [False, True])
def test_where_privacy_is_too_hard_to_find_only_parallel_loops_get_copies(monkeypatch, is_parallel):
    sch = schedule("""
def f(A: f32[900, 50], B: f32[900, 50]):
    T = tir.alloc(f32[50])
    for i in range(900):
        for j in range(50):
            T[j] = A[i, j] + 1
        for j in range(50):
            B[i, j] = T[49 - j]
""")
    if is_parallel:
        sch.parallel(sch.get_loops("B")[0])
    monkeypatch.setattr(storage, "if_affordable", lambda *_, **__: None)
    (home,) = storage.plan_storage(sch.program)
    assert (home is not None) == is_parallel
    a = np.arange(900 * 50, dtype=np.float32).reshape(900, 50)
    np.testing.assert_array_equal(build(sch.program)(a), a[:, ::-1] + 1)
