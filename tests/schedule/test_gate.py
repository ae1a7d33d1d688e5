"""The gate refuses a primitive's faults, and no step gets around it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from plain_python import refused, schedule
from planted_faults import is_accepted, proposals_made, refused_faults

import tir
from tir.schedule import Schedule
from tir.schedule.gate import primitive
from tir.schedule.primitives import loops
from tir.schedule.proposals import Annotated, Recomputed, Reordered
from tir.schedule.schedule import method_for
from tir.schedule.trace import CHOICES, STEP_NAMES

TEXTS = {
    "product": """
def f(A: f32[5, 7], B: f32[7, 3], C: f32[5, 3]):
    for i, j in tir.grid(5, 3):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(7))
""",
    "update": """
def f(A: f32[N, 7], S: f32[N]):
    for i, k in tir.grid(N, 7):
        if A[i, k] > -2:
            S[i] += A[i, k]
""",
    "stages": """
def f(A: f32[7, 5], B: f32[5, 4]):
    T = tir.alloc(f32[7, 5])
    U = tir.alloc(f32[5, 4])
    for i, j in tir.grid(7, 5):
        T[i, j] = A[i, j] * 2 if j < 4 else 1
    for i, j in tir.grid(5, 4):
        U[i, j] = T[i, j] - T[i + 2, j + 1]
        B[i, j] = U[i, j] + i
""",
    "sparse": """
def f(Index: i32[4], A: f32[N], S: f32[3]):
    assert N > 1
    for i in range(3):
        S[i] = tir.sum(A[Index[k]] + k for k in range(Index[i], Index[i + 1] + 3))
""",
    "norm": """
def f(A: f32[3, 5], S: f32[3]):
    E = tir.alloc(f32[3, 5])
    for i, j in tir.grid(3, 5):
        E[i, j] = tir.exp(A[i, j])
    for i in range(3):
        S[i] = tir.sum(E[i, j] for j in range(5))
""",
    "sweeps": """
def f(A: f32[7], X: u8[7], S: f32[7], H: i32[3]):
    D = tir.alloc(f32[7, 3])
    for i in range(1, 7):
        S[i] = S[i - 1] + A[i]
    for i in range(7):
        H[X[i] % 3] += i
    for i, j in tir.grid(7, 3):
        D[i, j] = D[i - 1, j] * 2 if i > 0 else A[j]
    for i in range(3):
        s = tir.sum(D[6, k] * A[i + k] for k in range(3))
        S[i] -= s * s
""",
    "bytes": """
def f(A: f32[6], B: f32[5]):
    T = tir.alloc(u8[6])
    for i in range(6):
        T[i] = u8(abs(A[i]) * 40) + 9
    for i in range(5):
        B[i] = f32(T[i]) - f32(T[i + 1] + 200)
""",
    "triangle": """
def f(A: f32[4, 5], B: f32[5, 4], C: f32[4, 4]):
    for i, j in tir.grid(4, 4):
        if A[i, j] > 0:
            C[i, j] = B[i, j]
        else:
            C[i, j] = A[i, j]
    for i, k in tir.grid(4, 5):
        for j in range(i + 1):
            C[i, j] += A[i, k] * (B[k, j] - 1)
""",
    "causal": """
def f(A: f32[6, 6], V: f32[6, 2], B: f32[6, 2]):
    X = tir.alloc(f32[6, 6])
    Top = tir.alloc(f32[6])
    for i, j in tir.grid(6, 6):
        X[i, j] = A[i, j] if j <= i else -tir.inf
    for i in range(6):
        Top[i] = tir.max(X[i, j] for j in range(6))
    for i, d in tir.grid(6, 2):
        B[i, d] = tir.sum(tir.exp(X[i, j] - Top[i]) * V[j, d] for j in range(6))
""",
}
TEXTS["finite"] = TEXTS["causal"].replace("-tir.inf", "-1e30")
TILED = "i, j, k = loops('C'); io, ii = sch.split(i, [None, 2]); "
ONLINE = "jo, ji = sch.split(loops('Top')[1], [None, 4]); sch.fuse_reductions('B', jo)"
PANEL = "i, k, j = loops('C_2'); jo, ji = sch.split(j, [None, 3]); sch.reorder(jo, i); "
STAGED = TILED + "sch.compute_at(copy := sch.cache_read('C', 'A', 'shared'), io); "
# A program, steps of which the last is under test, and the kinds of fault to plant in it.
CASES = [
    ("product", "sch.split(loops('C')[2], [None, 4])", "extent guard binding init"),
    ("update", "sch.split(loops('S')[0], [3, None])", "extent binding"),
    ("sparse", "sch.split(loops('S')[1], [None, 2])", "extent guard binding init"),
    ("product", TILED + "sch.fuse(j, k)", "extent guard binding place"),
    ("product", TILED + "sch.reorder(k, io)", "extent guard binding init"),
    ("product", TILED + "sch.loop_partition(k, [2, None])", "extent guard binding place"),
    (
        "stages",
        "sch.merge(loops('U')[0], loops(sch.cache_write('B', 0))[0])",
        "extent binding place",
    ),
    ("stages", "sch.fission(loops('U')[0], after='U')", "extent binding place"),
    ("product", TILED + "sch.skew(k, by=j)", "extent guard binding place"),
    (
        "product",
        "sch.reschedule({'C': lambda i, j, k: (k // 4, i + j, j, k)})",
        "extent binding place",
    ),
    ("sweeps", "sch.as_reduction('S_1')", "extent binding value reducer"),
    ("sweeps", "sch.blocked_scan(loops('S')[0], 4)", "extent guard binding place value"),
    ("sweeps", "sch.rfactor(loops('H')[0])", "extent binding place reducer"),
    ("sweeps", "sch.fold_storage('D', lambda i, j: (i % 2, j))", "extent binding value"),
    ("sweeps", "sch.privatize('s', loops('s')[0])", "extent binding value"),
    ("sweeps", "sch.compute_inline('s')", "extent binding value"),
    ("triangle", "sch.merge_branches('C')", "extent binding value"),
    ("triangle", PANEL + "sch.precompute('C_2', jo, k, ji)", "extent guard binding place value"),
    ("triangle", PANEL + "sch.accumulate_at('C_2', i)", "extent guard binding place value reducer"),
    ("product", TILED + "sch.reverse(ii)", "extent guard binding init"),
    ("product", TILED + "sch.add_unit_loop(k)", "extent guard binding init"),
    (
        "product",
        TILED + "sch.rewrite(str(sch.program).replace('io', 'tile'))",
        "extent guard binding init",
    ),
    ("product", TILED + "sch.parallel(io)", "extent guard binding init"),
    ("product", TILED + "sch.vectorize(k)", "extent guard binding init"),
    ("product", TILED + "sch.unroll(ii)", "extent guard binding init"),
    ("product", TILED + "sch.bind(io, 'blockIdx.x')", "extent guard binding init"),
    ("product", TILED + "sch.prefetch(io, 'A')", "extent guard binding init"),
    ("product", STAGED + "sch.pipeline(io, 2)", "extent guard binding init place"),
    (
        "product",
        "sch.tensorize(loops(sch.cache_read('C', 'B'))[-1], 'three')",
        "extent binding value",
    ),
    ("product", TILED + "sch.cache_read('C', 'A')", "extent guard binding init place value"),
    ("sparse", "sch.cache_read('S', 'A')", "extent binding init place value"),
    ("product", TILED + "sch.cache_write('C', 0)", "extent guard binding init place value"),
    ("update", "sch.cache_write('S', 0)", "extent binding init place reducer"),
    ("product", "sch.reindex('C', [['j', 'i']])", "extent binding init place value"),
    (
        "stages",
        "sch.compute_at('T', sch.split(loops('U')[0], [None, 2])[0])",
        "extent guard binding place",
    ),
    (
        "product",
        TILED + "sch.reverse_compute_at(sch.cache_write('C', 0), io)",
        "extent guard binding init place",
    ),
    ("stages", "sch.compute_inline('T')", "extent binding value"),
    ("stages", "sch.reverse_compute_inline('B')", "extent binding value"),
    (
        "product",
        TILED + "sch.reverse_compute_inline(sch.cache_write('C', 0))",
        "extent guard binding init",
    ),
    ("product", TILED + "sch.decompose_reduction('C', io)", "extent guard binding place value"),
    (
        "product",
        "sch.rfactor(sch.split(loops('C')[2], [None, 4])[1])",
        "extent guard binding init place reducer",
    ),
    ("update", "sch.rfactor(loops('S')[1])", "extent binding place reducer value"),
    ("causal", ONLINE, "extent guard binding place reducer"),
    (
        "causal",
        ONLINE + "; sch.skip_neutral(jo, assume_finite=['V'])",
        "extent guard binding place value",
    ),
    (
        "finite",
        ONLINE + "; sch.skip_neutral(jo, assume_finite=['V'])",
        "extent guard binding place value",
    ),
    ("causal", "sch.rewrite_mask('X', 'add', assume_finite=['A'])", "extent binding value"),
    ("stages", "sch.transform_layout('T', lambda i, j: (j, i))", "extent binding place"),
    ("stages", "sch.storage_align('T', 0, 0, 8)", "extent binding place"),
    ("bytes", "sch.set_dtype('T', 'i16')", "extent place value"),
    ("stages", "sch.swizzle('T')", "extent binding place"),
    ("stages", "sch.set_scope('T', 'local')", "extent binding place"),
    (
        "stages",
        "sch.compute_at('T', loops('U')[0]); sch.rolling_buffer('T')",
        "extent binding place",
    ),
    ("product", "sch.pad_einsum('C', [2, 2, 4])", "extent binding init place value"),
    (
        "norm",
        "sch.compute_inline('E'); sch.pad_einsum('S', [2, 4])",
        "extent binding init place value",
    ),
    ("norm", "sch.pad_for_divisibility({('A', 1): 4})", "extent binding init place value"),
    (
        "norm",
        "sch.pad_for_divisibility({('A', 1): 4}); sch.ensure_padding('E', 5)",
        "extent binding init place value",
    ),
    ("stages", "sch.decompose_padding('T', loops('T')[0])", "extent guard binding value"),
]
tir.define_intrinsic(
    "three",
    tir.parse("def f(D: f32[3], S: f32[3]):\n for i in range(3):\n  D[i] = S[i]"),
    "memcpy($D, $S, 3 * sizeof(float));",
)


def last_step(steps):
    return re.findall(r"(?:^|; )sch\.(\w+)", steps)[-1]


@pytest.mark.parametrize(
    ("text", "steps", "kinds"),
    CASES,
    ids=[f"{last_step(steps)}-{text}" for text, steps, _ in CASES],
)
def test_planted_faults_are_refused(text, steps, kinds):
    sch = schedule(TEXTS[text])
    with proposals_made() as made:
        exec(steps, {"sch": sch, "loops": sch.get_loops})
    found = set()
    while made and made[-1][0] == last_step(steps):
        _, before, proposal = made.pop()
        assert is_accepted(before, proposal)
        found.update(
            refused_faults(
                before, proposal, lambda faults: [one for one in faults if one[0] in kinds.split()]
            )
        )
    assert found == set(kinds.split())


PRIMITIVES = STEP_NAMES - {"get_loops", "group", "end_group", *CHOICES}  # see test_groups.py


def test_each_primitive_has_faults_planted():
    assert {last_step(steps) for _, steps, _ in CASES} == PRIMITIVES


def test_the_manual_says_what_is_proved_of_each_primitive():
    page = (Path(__file__).parents[2] / "docs" / "design.md").read_text()
    rows = [line.split("|") for line in page.splitlines() if line.startswith("| `")]
    for name in PRIMITIVES:
        listed = {row[1].strip(" `") for row in rows if f"`{name}`" in row[-2]}
        assert {kind.__name__ for kind in getattr(Schedule, name).kinds} <= listed, name


def test_a_broken_split_is_a_refusal(monkeypatch):
    monkeypatch.setattr(loops, "guarded", lambda body, *tests: body)
    sch = schedule(TEXTS["product"])
    with refused(
        sch, r"would change the result: block C at \(i=\d, j=\d, k=7\) would run, which it did not"
    ):
        sch.split(sch.get_loops("C")[2], [None, 4])


def test_a_false_hint_proves_nothing(monkeypatch):
    monkeypatch.setattr(loops, "origins_in", lambda *_: {})
    sch = schedule(TEXTS["product"])
    with refused(sch, "would no longer run in loop k"):
        sch.split(sch.get_loops("C")[2], [None, 4])


def test_no_step_gets_around_the_gate():
    def returns(program):
        return program

    def yields_a_program(program):
        yield program

    def yields_another_kind(program):
        yield Recomputed(program)

    program = tir.parse(TEXTS["product"])
    with pytest.raises(TypeError, match="@primitive"):
        method_for(returns)
    with pytest.raises(TypeError, match="must declare its kinds"):
        primitive(Reordered)(returns)
    with pytest.raises(TypeError, match="must declare its kinds"):
        primitive()(yields_another_kind)
    for function in (yields_a_program, yields_another_kind):
        with pytest.raises(TypeError, match="has not declared"):
            primitive(Reordered)(function).apply(program)


def test_a_step_may_change_nothing_but_loops_blocks_and_storage():
    program = tir.parse(TEXTS["stages"])
    first, second = program.temporaries
    changed = [
        replace(program, params=program.params[::-1]),
        replace(program, temporaries=(replace(first, shape=(6, 5)), second)),
        replace(program, temporaries=(replace(first, dtype=tir.f16), second)),
        replace(program, temporaries=(second,)),
        replace(program, finite=("A",)),
        replace(program, body=(*program.body, program.body[0])),
    ]
    assert is_accepted(program, Annotated(program))
    assert not any(
        is_accepted(program, kind(one))
        for one in changed
        for kind in (Annotated, Reordered, Recomputed)
    )


def pipelined():
    sch = schedule(TEXTS["product"])
    names = {"sch": sch, "loops": sch.get_loops}
    exec(STAGED + "sch.pipeline(io, 2)", names)
    return sch, names["io"]


def test_a_pipeline_is_proved_after_later_steps():
    sch, io = pipelined()
    with refused(sch, "does not start with a copy to shared memory"):
        sch.set_scope("A_shared", "local")
    with refused(sch, "does not start with a copy to shared memory"):
        sch.compute_inline("A_shared")
    with refused(sch, "must be serial"):
        sch.parallel(io)


def test_a_pipeline_is_proved_when_text_is_parsed():
    text = """
def f(A: f32[9]):
    T = tir.alloc(f32[8], "shared")
    for i in range(8):
        tir.pipeline(stages=2)
        T[i] = A[i]
        A[i + 1] = T[i] * 2
"""
    with pytest.raises(
        tir.ProgramError, match="cannot run ahead: it uses A, which the rest of loop i writes"
    ):
        tir.parse(text)
    assert tir.parse(text.replace("T[i] = A[i]", "T[i] = i")).body[0].stages == 2


def test_an_update_that_nothing_reads_must_still_follow_a_write():
    nests = ["for i in range(3):\n  T[i] = 0", "for i in range(3):\n  T[i] += A[i]"]
    sch = schedule("def f(A: f32[3]):\n T = tir.alloc(f32[3])\n " + "\n ".join(nests))
    swapped = replace(sch.program, body=sch.program.body[::-1])
    assert not is_accepted(sch.program, Reordered(swapped)) and not is_accepted(
        sch.program, Recomputed(swapped)
    )
