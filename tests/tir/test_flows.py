"""isl's search for the last write has been seen to miss one, so its answers are held against
enumeration.
"""

import itertools
from collections import defaultdict

import pytest
from enumerated_flows import assert_flows_agree
from every_step import STEPS, scheduled

import tir
from tir.analysis import flows, initial_values

OVERWRITES = """
def f(A: f32[N], B: f32[6]):
    for t, i in tir.grid(3, N):
        B[(i * 5 + t) % 6] = B[(i + t // 2) % 6] - A[i]
        if i % 3 == 1:
            B[i // 2 % 6] += A[i]
"""


@pytest.mark.parametrize("name", STEPS)
def test_scheduled_programs(name):
    assert assert_flows_agree(scheduled(name).program, {"M": 3, "N": 5}) > 0


@pytest.mark.parametrize("size", [0, 1, 7])
@pytest.mark.parametrize("update", ["+=", "*="])
def test_elements_that_are_written_again_and_again(size, update):
    text = f"{OVERWRITES}        B[t] {update} 2"
    assert assert_flows_agree(tir.parse(text), {"N": size}) == 1


@pytest.mark.parametrize("first_store", ["=", "+="])
@pytest.mark.parametrize("second_store", ["=", "+="])
def test_guards_that_fix_the_variable_of_a_loop(first_store, second_store):
    guards = ["i == 1", "i == 3", "i < 3"]
    for first, second, last in itertools.product(guards, guards, ["i == 5", "i > 3"]):
        program = tir.parse(f"""
def f(A: i32[6], B: i32[1], C: i32[6]):
    for i in range(6):
        if {first}: B[0] {first_store} A[i]
        if {second}: B[0] {second_store} A[i]
        if {last}: C[i] = B[0]
""")
        assert assert_flows_agree(program, {}) == 2


def test_the_last_write_in_every_second_iteration():
    program = tir.parse("""
def f(T: i32[N + 10]):
    for i, j in tir.grid(tir.minimum(N, 5), 4):
        for k in range(i, 5):
            T[i + k] += 1
            if i == 2 * j:
                T[2] = k
""")
    assert assert_flows_agree(program, {"N": 5}) == 1


def test_an_index_that_is_affine_only_because_its_axis_is_a_constant():
    program = tir.parse("""
def f(B: i32[2]):
    B[0] = 1
    with tir.block("again", j=0):
        B[j // -2 % 2] = 2
""")
    assert assert_flows_agree(program, {}) == 1


def test_a_missed_write_would_be_noticed(monkeypatch):
    found = flows._any_writes
    monkeypatch.setattr(
        flows, "_any_writes", lambda *args: [one for one in found(*args) if one[:2] != ("B", "B_1")]
    )
    program = tir.parse(OVERWRITES.replace("tir.grid(3", "tir.grid(2"))
    with pytest.raises(AssertionError, match="isl's flows of B lack"):
        assert_flows_agree(program, defaultdict(lambda: 7))
    flows._answers.cache_clear()


def is_searched(monkeypatch, program):
    """Whether the flows of T need isl's search."""
    flows._answers.cache_clear()
    searches = []
    monkeypatch.setattr(flows, "_any_writes", lambda *args: searches.append(args) or [])
    flows.flows(program, "T")
    flows._answers.cache_clear()
    return bool(searches)


@pytest.mark.parametrize(
    ("written", "read", "is_quick"),
    [("j", "3 - j", True), ("j // 2 * 2", "j // 2 * 2", False), ("(j + i) % 5", "j", False)],
    ids=["once", "twice", "in an earlier iteration"],
)
def test_a_temporary_that_each_iteration_writes_anew(monkeypatch, written, read, is_quick):
    program = tir.parse(f"""
def f(A: f32[N, 4], B: f32[N, 4]):
    T = tir.alloc(f32[5])
    for i in range(N):
        for j in range(4):
            T[{written}] = A[i, j]
        for j in range(4):
            T[{written}] += 1
        for j in range(4):
            B[i, j] = T[{read}]
""")
    assert assert_flows_agree(program, {"N": 6}) > 0
    assert is_searched(monkeypatch, program) != is_quick


@pytest.mark.parametrize(
    ("second", "is_quick"), [("2 * i + 1", True), ("2 * i + 2", False), ("i // 2 * 2 + 1", False)]
)
def test_two_writers_and_reads_between_the_updates(monkeypatch, second, is_quick):
    program = tir.parse(f"""
def f(A: f32[N], T: f32[2 * N + 3], B: f32[N, 3]):
    for i in range(N):
        T[2 * i] = A[i]
    for i in range(N):
        T[{second}] = -A[i]
    for i, j in tir.grid(N, 3):
        B[i, j] = T[i + j]
        T[i] += A[i]
""")
    assert assert_flows_agree(program, {"N": 5}) == 2
    assert is_searched(monkeypatch, program) != is_quick


def test_the_last_write_in_a_loop_that_ends_at_a_quotient_of_a_size():
    program = tir.parse("""
def f(A: f64[N + 2], B: f64[N + 2, 3, 4]):
    T = tir.alloc(f64[2, 3, 3])
    for i, j, l in tir.grid((N + 3) // 2 * 2, 3, 3):
        T[i % 2, j, l] = A[i // 2]
    for i, j, l in tir.grid(N + 2, 3, 4):
        if l < 3:
            with tir.block("B", i=N - i + 1, j=j, l=l):
                B[i, j, l] = T[i % 2, j, l]
""")
    for size in (0, 1, 4):
        assert_flows_agree(program, {"N": size})


@pytest.mark.parametrize(("first", "is_read"), [("B[i, 0]", True), ("1", False)])
def test_many_writers_in_one_nest_need_no_flows_to_show_a_first_read(first, is_read, monkeypatch):
    lines = [f"  B[i, {at + 1}] = B[i, {at}] * 2" for at in range(20)]
    head = ["def f(B: f32[N, 21]):", " for i in range(N):", f"  B[i, 0] = {first} * 3 + 1"]
    if is_read:
        monkeypatch.delattr(initial_values, "flows")
    answer = initial_values.needs_initial_value(tir.parse("\n".join(head + lines)), "B")
    assert answer == (is_read, is_read)
