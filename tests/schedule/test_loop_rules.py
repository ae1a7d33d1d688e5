from dataclasses import replace

import pytest
from plain_python import assert_runs_as, check_schedule, schedule
from programs import SOFTMAX

import tir
from tir.codegen import as_target, build
from tir.schedule import auto_schedule
from tir.schedule.rules.cpu import rows as cpu_rows
from tir.schedule.rules.cpu import threads as cpu_threads

PROGRAMS = {
    "chain": """
def f(A: f32[M, N], B: f32[M, N]):
    T = tir.alloc(f32[M, N])
    for i, j in tir.grid(M, N):
        T[i, j] = A[i, j] * 2
    for i, j in tir.grid(M, N):
        B[i, j] = tir.maximum(T[i, j], 0) + 1
""",
    "softmax": SOFTMAX,
    "layer norm": """
def f(A: f32[M, N], G: f32[N], B: f32[M, N]):
    for i in range(M):
        mean = tir.sum(A[i, k] for k in range(N)) / N
        spread = tir.sum((A[i, k] - mean) ** 2 for k in range(N)) / N
        for j in range(N):
            B[i, j] = (A[i, j] - mean) * tir.rsqrt(spread + 0.001) * G[j]
""",
    "transpose": """
def f(A: f32[M, N], B: f32[N, M]):
    for i, j in tir.grid(N, M):
        B[i, j] = A[j, i]
""",
    "stencil": """
def f(A: f32[M + 2, N + 2], B: f32[M, N]):
    for y, x in tir.grid(M, N):
        B[y, x] = tir.sum(A[y + r, x + c] * (r + 2 * c) for r in range(3) for c in range(3))
""",
    "two stencils": """
def f(A: f32[M + 2, N + 2], B: f32[M, N]):
    T = tir.alloc(f32[M + 2, N])
    for y, x in tir.grid(M + 2, N):
        T[y, x] = (A[y, x] + A[y, x + 1] - A[y, x + 2]) / 4
    for y, x in tir.grid(M, N):
        B[y, x] = T[y, x] - T[y + 1, x] + T[y + 2, x]
""",
}
AWKWARD = [
    "pass",
    "A[0, 0] = 1",
    "for i in range(0):\n  A[i, 0] = 1",
    "for i, j in tir.grid(8, 8):\n  A[i + 1, j] = A[i, j + 1] + 1",
    "for i, j in tir.grid(9, 9):\n  A[i, j] = A[j, i]",
    "for i in range(9):\n  A[abs(At[i]) % 9, 0] += i",
    "for i in range(9):\n  At[i] = tir.argmax(A[i, k] for k in range(i + 1))",
    "for i in range(9):\n  for j in range(abs(At[i])):\n   if A[i, j] > 0:\n    A[i, j] = 0",
    "for i in range(9):\n  At[i] = i\n for i in range(8):\n  A[i, 0] = At[8 - i] + At[i]",
]


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rules(name, threads, is_static, monkeypatch):
    # With threads for so little work, plain Python can be the reference.
    monkeypatch.setattr(cpu_threads, "WORK_FOR_THREADS", 2**12)
    monkeypatch.setattr(cpu_rows, "WORK_FOR_THREADS", 2**12)
    cpu = replace(as_target("c"), threads=threads)
    text, sizes = PROGRAMS[name], {"M": 67, "N": 131}
    sch = auto_schedule(tir.parse(text).specialize(**sizes if is_static else {}), cpu)
    printed = str(sch.program)
    assert "tir.vectorized" in printed
    assert ("tir.parallel" in printed) == (threads > 1)
    assert len(sch.program.body) == 1
    assert ("pipeline" in str(sch.explain())) == (name == "two stencils")
    assert_runs_as(
        build(sch.program),
        text,
        [sizes] if is_static else [sizes, {"M": 1, "N": 3}, {"M": 0, "N": 1}],
    )
    assert auto_schedule(sch.program, cpu).program == sch.program


@pytest.mark.parametrize("body", AWKWARD)
def test_any_valid_program_is_taken(body):
    text = f"def f(A: f32[9, 9], At: i64[9]):\n {body}"
    check_schedule(auto_schedule(tir.parse(text), "c"), text)


@pytest.mark.parametrize(
    "steps",
    [
        "sch.split(sch.fuse(y, x), [None, 7])",
        "sch.split(x, [3, None])",
        "sch.compute_at('T', y); sch.rolling_buffer('T')",
        "sch.skew(x, y); sch.reorder(x, y)",
        "sch.bind(y, 'blockIdx.x'); sch.transform_layout('T', lambda y, x: (x, y))",
        "sch.loop_partition(y, [2, None]); sch.reverse(x)",
    ],
)
def test_a_scheduled_program_is_taken(steps):
    sch = schedule(text := PROGRAMS["two stencils"])
    exec(steps, dict(zip("yx", sch.get_loops("B"), strict=True), sch=sch))
    assert_runs_as(
        build(auto_schedule(sch.program, "c").program), text, [{"M": 1, "N": 2}, {"M": 9, "N": 19}]
    )
