"""A large program becomes a function for each distinct group of nests, and shares its scratch."""

import re

import numpy as np
import pytest

import tir
from tir.codegen import build, validate
from tir.schedule import Schedule

LAYERS = 17  # of two blocks or more, which is past what stays in one function
EMULATED = {"target": "cuda:sm_80", "emulate": True}


def layered(head, layer, first="", last="", count=LAYERS):
    layers = "".join(layer.format(n=n, next=n + 1) for n in range(count))
    return tir.parse(f"def f({head}):{first}{layers}{last}")


def functions_of(kernel):
    return set(re.findall(r"tir_group_\d+\b", kernel.source))


def chain(count, rows="N"):
    layer = f"""
    T{{n}} = tir.alloc(f32[{rows}, 70])
    X{{next}} = tir.alloc(f32[{rows}, 70])
    for i, j in tir.grid({rows}, 70):
        T{{n}}[i, j] = X{{n}}[i, 69 - j] * W[j + 1, {{n}}]
    for i, j in tir.grid({rows}, 70):
        X{{next}}[i, j] = T{{n}}[{rows} - 1 - i, j] * scale + X{{n}}[i, j]"""
    last = f"""
    for i, j in tir.grid({rows}, 70):
        Y[i, j] = X{count}[i, j] + T0[i, j]"""
    head = f"X0: f32[{rows}, 70], W: f32[72, {count}], scale: f32, Y: f32[{rows}, 70]"
    return layered(head, layer, last=last, count=count)


def test_layers_share_their_code_and_their_memory():
    few, many = chain(LAYERS), chain(2 * LAYERS)
    validate(few, few, sizes={"N": 3})
    small, large = build(few), build(many)
    assert len(functions_of(small)) == len(functions_of(large)) == 3
    # T0 lives to the end, beside the three that a layer needs.
    assert small.scratch_bytes(N=16) == large.scratch_bytes(N=16) == 4 * 16 * 70 * 4


@pytest.mark.parametrize("options", [{}, EMULATED])
def test_a_small_program_shares_its_memory_too(options):
    program = chain(4, rows=16)
    sch = Schedule(program)
    for name in [*(buffer.name for buffer in program.temporaries), "Y"]:
        sch.bind(sch.get_loops(name)[0], "blockIdx.x")
    validate(sch.program, program, **options)
    assert build(sch.program, **options).scratch_bytes() == 4 * 16 * 70 * 4


def test_a_slot_is_as_large_as_its_largest_user():
    program = tir.parse("""
def f(A: f32[M], B: f32[N], S: f32[3]):
    P = tir.alloc(f32[M])
    Q = tir.alloc(f32[N])
    R = tir.alloc(f32[1100])
    for i in range(M):
        P[i] = A[i] * 2
    S[0] = tir.sum(P[i] for i in range(M))
    for i in range(N):
        Q[i] = B[i] * 3
    S[1] = tir.sum(Q[i] for i in range(N))
    for i in range(1100):
        R[i] = i
    S[2] = tir.max(R[i] for i in range(1100))""")
    kernel = build(program)
    for m, n in (1, 1600), (2400, 2), (0, 0):
        assert kernel.scratch_bytes(M=m, N=n) == 4 * max(m, n, 1104)
        validate(program, program, sizes={"M": m, "N": n})


ROWS = """
    for i in range(5):
        for j in range(1100):
            T[j] = X[i, j] + {n}
        for j in range(1100):
            X[i, j] = T[1099 - j] / 2"""


@pytest.mark.parametrize("is_carried", [False, True])
def test_threads_keep_their_own_copy_of_a_row_that_all_layers_use(is_carried):
    carried = """
    for j in range(1100):
        T[j] = j
    for j in range(1100):
        X[0, j] += T[j]"""
    first = "\n    T = tir.alloc(f32[1100])"
    program = layered("X: f32[5, 1100]", ROWS, first, carried if is_carried else "")
    sch = Schedule(program)
    sch.parallel(sch.get_loops("T")[0])
    source = build(sch.program).source
    assert "omp_get_thread_num() * tir_own" in source and ("tir_group" in source) != is_carried
    validate(sch.program, program)


def test_a_failed_check_names_the_buffer_of_its_own_layer():
    layer = """
    T{n} = tir.alloc(f32[4])
    for i in range(4):
        T{n}[i] = A[i] + 1
    for i in range(4):
        B[{n}, i] = T{n}[At[{n}, i]]"""
    kernel = build(layered(f"A: f32[4], At: i32[{LAYERS}, 4], B: f32[{LAYERS}, 4]", layer))
    assert len(functions_of(kernel)) == 2
    values, at = np.arange(4, dtype=np.float32), np.full((LAYERS, 4), 3, np.int32)
    assert (kernel(values, at) == 4).all()
    at[11, 2] = 4
    with pytest.raises(tir.CallError, match="an index of T11 is out of bounds"):
        kernel(values, at)


def test_sizes_that_are_too_large_are_refused_before_any_layer_writes():
    layer = "\n    B[{n}] = 1\n    B[{n}] += 1"
    last = "\n    B[0] = 7 if N**4 // 3 > N + 5 else 8"
    kernel = build(layered(f"A: f32[N, 0], B: f32[{LAYERS}]", layer, last=last))
    assert functions_of(kernel) and kernel(np.zeros((9, 0), np.float32))[:2].tolist() == [7, 2]
    out = np.zeros(LAYERS, np.float32)
    with pytest.raises(tir.CallError, match="nothing has been written"):
        kernel(np.zeros((2**40, 0), np.float32), out)
    assert not out.any()


def test_a_read_of_what_no_layer_wrote_is_refused():
    layer = "\n    T[{n}] = A[0]\n    A[0] = T[{n}] + 1"
    first = f"\n    T = tir.alloc(f32[{LAYERS + 1}])"
    assert layered("A: f32[1]", layer, first, f"\n    A[0] = T[{LAYERS - 1}] + T[0]")
    with pytest.raises(tir.ProgramError, match=rf"T\[{LAYERS}\], which nothing has written"):
        layered("A: f32[1]", layer, first, f"\n    A[0] = T[{LAYERS}]")


def test_an_upper_bound_on_a_size_does_not_size_the_temporaries():
    program = tir.parse("""
def f(A: f32[N], B: f32[N]):
    assert N <= 1000000
    T = tir.alloc(f32[N, N])
    for i, j in tir.grid(N, N):
        T[i, j] = A[i] * A[j]
    for i in range(N):
        B[i] = tir.sum(T[k, i] for k in range(N))
""")
    kernel = build(program)
    assert kernel.scratch_bytes(N=4) == 64
    assert kernel(np.ones(4, np.float32)).tolist() == [4] * 4


@pytest.mark.parametrize("change", ["= X[i] * 3", "= 0\n        T[i] += X[i]"])
def test_a_write_that_data_may_skip_leaves_what_an_earlier_group_wrote(change):
    layer = f"""
    for i in range(6):
        T[i] = X[5 - i] + {{n}}
    for i in range(6):
        if X[i] % 2 == 0:
            T[i] {change}
        X[i] = T[i]"""
    program = layered("X: i32[6]", layer, "\n    T = tir.alloc(i32[6])")
    assert functions_of(build(program))
    validate(program, program)


def test_groups_share_a_temporary_whose_flows_are_too_hard_to_find(monkeypatch):
    program = layered("X: f32[5, 1100]", ROWS, "\n    T = tir.alloc(f32[1100])")
    assert "f32* __restrict T" not in build(program).source
    monkeypatch.setattr("tir.codegen.functions.if_affordable", lambda work: None)
    assert "f32* __restrict T" in build(program).source
    validate(program, program)
