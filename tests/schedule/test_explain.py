"""What `explain` says of the rules, of refusals, and of what limits a nest."""

from dataclasses import replace

import pytest
from plain_python import check_schedule, schedule

import tir
from tir.codegen import as_target
from tir.schedule import Schedule, auto_schedule

CPU, GPU = "c:x86-64-v3", "cuda:sm_80"
MATMUL = """
def f(A: f32[99, 99], B: f32[99, 99], C: f32[99, 198], P: i64[99]):
    for i, j, k in tir.grid(99, 99, 99):
        C[i, j] += A[i, k] * B[k, j]
"""
WAVE = """
def f(A: i32[400, 400]):
    for i in range(1, 400):
        for j in range(1, 400):
            A[i, j] = A[i - 1, j] - A[i, j - 1]
"""
SWEEPS = """
def f(A: f32[9, 300, 300]):
    for t in range(1, 9):
        for i, j in tir.grid(300, 300):
            A[t, i, j] = A[t - 1, j, i]
"""


def said(sch, *args, **keywords):
    """The explanation, on one line."""
    return " ".join(sch.explain(*args, **keywords).split())


def test_a_nest_that_its_rule_took_whole():
    assert said(auto_schedule(tir.parse(MATMUL), CPU)).endswith(
        "rules contraction (packed, right operand, left operand, threads)"
        " limit few threads: it has work for 3 of the target's 8"
    )


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ("C[i, j] = C[i, j] / 2 + A[i, k] * B[k, j]", "is no reduction; write its update as"),
        ("C[i, 2 * j] += A[i, k] * B[k, j]", "would have to be an axis of its own"),
        ("C[i, j] += A[i, k] * C[k, j]", "the terms of block C read C, which it writes"),
        ("C[i, j] += A[i, k] * B[abs(P[k]) % 99, j]", "block C takes an index from data"),
    ],
)
def test_why_a_near_miss_is_no_contraction(update, reason):
    text = MATMUL.replace("C[i, j] += A[i, k] * B[k, j]", update)
    found = said(auto_schedule(tir.parse(text), CPU))
    assert "rules contraction" not in found
    assert reason in found.partition("refused contraction: ")[2]


def test_a_recurrence_is_told_its_dependences():
    found = said(auto_schedule(tir.parse(WAVE), CPU))
    assert "rules none" in found and "so there is little to gain" in found
    assert "refused loops, threads: parallel(i) would change the result" in found
    assert "refused loops, vectors: vectorize(j) would change the result" in found
    assert "limit one thread, for the reason above" in found
    assert "limit no vectors for block A, for the reason above" in found
    on_gpu = said(Schedule(tir.parse(WAVE)), target=GPU)
    assert "limit one thread: block A at (i=2, j=1) reads A[1, 1], which (i=1, j=1)" in on_gpu


def test_the_limits_of_a_hand_made_schedule_follow_its_steps():
    sch = schedule(MATMUL)
    i, j, k = sch.get_loops("C")
    found = said(sch, target=CPU)
    assert "one thread, though loop i could be parallel" in found
    assert "no vectors for block C, though loop j could be vectorized" in found
    assert "strided access: block C reads B with a stride of 99 along loop k" in found

    sch.reorder(k, j)
    sch.parallel(i)
    sch.vectorize(j)
    assert said(sch, target=CPU) == (
        "nest of C rules none"
        " limit no register tile: block C is a contraction, and no loop around it is unrolled"
    )
    sch.transform_layout("B", lambda k, j: (j, k))
    assert "reads B with a stride of 99 along loop j" in said(sch, target=CPU)


def test_a_loop_around_the_threads_or_the_kernel():
    program = tir.parse(SWEEPS)
    assert "wait for each other in every iteration of loop t" in said(auto_schedule(program, CPU))
    assert "a launch for every iteration of loop t" in said(auto_schedule(program, GPU))


def test_bound_loops_are_judged_for_a_gpu():
    sch = schedule(SWEEPS)
    _, i, j = sch.get_loops("A")
    sch.bind(i, "blockIdx.x")
    assert "no loop around block A is bound to threads" in said(sch)
    sch.bind(j, "threadIdx.x")
    assert "block A reads A with a stride of 300 along loop j" in said(sch)
    assert "block A writes" not in said(sch)


def test_a_users_attempts_are_reported_by_name():
    sch = schedule(WAVE)
    i, j = sch.get_loops("A")
    with sch.attempt("tiles", "A"):
        _, inner = sch.split(j, [None, 4])
        with sch.attempt("unrolling"):
            sch.unroll(inner)
        with sch.attempt("threads"):
            sch.parallel(i)
    with sch.attempt("taken back", "A"):
        with sch.attempt("strips"):
            sch.split(i, [None, 2])
        raise tir.ScheduleError("it does not pay")
    with sch.attempt():
        sch.parallel(inner)
    found = said(sch, target=CPU)
    assert "rules tiles (unrolling) refused tiles, threads: parallel(i) would change" in found
    assert "refused taken back: it does not pay" in found and "strips" not in found
    assert "other attempts refused steps: parallel(ji) is refused" in found
    with pytest.raises(tir.ScheduleError, match="name is a string"), sch.attempt(i):
        pass


def test_alike_nests_are_one_entry_and_a_block_selects_its_own():
    params = ", ".join(f"B{n}: f32[64]" for n in range(3))
    nests = "".join(f"\n for i in range(64):\n  B{n}[i] = A[i] + {n}" for n in range(3))
    sch = auto_schedule(tir.parse(f"def f(A: f32[64], {params}):{nests}"), CPU)
    assert said(sch).startswith("nest of B0 (and 2 alike: B1, B2) rules loops (vectors)")
    assert said(sch, "B1").startswith("nest of B1 rules loops (vectors)")
    with pytest.raises(tir.ScheduleError, match="there is no block named 'B7'"):
        sch.explain("B7")


def test_an_inlined_block_is_reported_with_its_reader():
    text = """
def f(A: f32[64], B: f32[64]):
    T = tir.alloc(f32[64])
    for i in range(64):
        T[i] = A[i] * 2
    for i in range(64):
        B[i] = T[i] + 1
"""
    found = said(auto_schedule(tir.parse(text), CPU))
    assert found.startswith("nest of B rules inlining, then loops (vectors)")


@pytest.mark.parametrize("name", ["c:x86-64-v2", "c:x86-64-v4", "c:neoverse-n1"])
def test_rules_take_the_vectors_and_threads_from_the_target(name):
    cpu = replace(as_target(name), threads=1)
    text = MATMUL.replace("99", "33")
    sch = auto_schedule(tir.parse(text), cpu)
    height, vectors = sch.trace.decisions["C.tile"]
    assert cpu.vector_registers // 2 < (height + 1) * vectors < cpu.vector_registers
    assert f"tir.vectorized({vectors * cpu.vector_bytes // 4})" in str(sch.program)
    assert "thread" not in said(sch) and "parallel" not in str(sch.trace)
    check_schedule(sch, text)


@pytest.mark.parametrize("source", ["A{n}[i + 1]", "A{n}[i - 1]"])
def test_each_copy_of_a_group_has_the_notes_under_its_own_names(source):
    params = ", ".join(f"A{n}: f32[66]" for n in range(3))
    nests = "".join(
        f"\n for i in range(1, 65):\n  A{n}[i] = {source.format(n=n)} - 1" for n in range(3)
    )
    sch = schedule(f"def f({params}):{nests}")
    with sch.group("A0", "A0", ["A1", "A2"]) as part:
        (i,) = part.get_loops("A0")
        with part.attempt("threads", "A0"):
            part.parallel(i)
        if "+" in source:  # otherwise the part has a refusal, and no step
            with part.attempt("unrolling", "A0"):
                part.unroll(i)
    found = said(sch, "A2")
    assert "refused threads: parallel(i) would change the result: block A2 at" in found
    assert ("rules unrolling" in found) == ("+" in source)
    assert "A0" not in found
