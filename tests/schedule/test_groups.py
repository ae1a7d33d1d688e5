"""`sch.group` schedules equal groups of nests once, and `auto_schedule` finds them."""

from dataclasses import replace

import numpy as np
import pytest
from planted_faults import faults

import tir
from tir.codegen import build, validate
from tir.ir.expr import Load
from tir.ir.stmt import Block
from tir.ir.traversal import find, rewrite
from tir.ir.tree import paths, swap
from tir.schedule import Schedule, Trace, auto_schedule, gate
from tir.schedule.groups import groups_named, with_copies

LAYER = """
    P{n} = tir.alloc(f32[5, 6])
    X{next} = tir.alloc(f32[5, 6])
    for i, j in tir.grid(5, 6):
        P{n}[i, j] = tir.sum(X{n}[i, k] * W[{n}, k, j] for k in range(6))
    for i, j in tir.grid(5, 6):
        X{next}[i, j] = X{n}[i, j] + P{n}[i, j] / 64"""


def network(layers, layer=LAYER):
    body = "".join(layer.format(n=n, next=n + 1) for n in range(layers))
    return f"""def f(X0: f32[5, 6], W: f32[{layers}, 6, 6], jo: f32[5, 6]):{body}
    for i, j in tir.grid(5, 6):
        jo[i, j] = X{layers}[i, j]"""


def padded(part):
    part.pad_einsum("P0", [1, 4, 1])
    _, j, k = part.get_loops("P0")
    outer, lanes = part.split(j, [None, 4])  # the outer is jo, as is a buffer of the whole program
    part.reorder(outer, k, lanes)
    part.vectorize(lanes)


def grouped():
    sch = Schedule(tir.parse(network(3)))
    with sch.group("P0", "X1", repeats=["P1", "P2"]) as part:
        assert part.program.buffers["W"].shape == (1, 6, 6) and part.program.is_temporary("P0")
        padded(part)
    return sch


def test_each_layer_gets_a_copy_under_its_own_names():
    sch = grouped()
    assert {"P0_pad", "P1_pad", "P2_pad"} <= sch.program.buffers.keys()
    assert tir.parse(str(sch.program)) == sch.program
    sch.unroll(sch.get_loops("P1")[0])
    validate(sch.program, tir.parse(network(3)))


def test_the_trace_repeats_it_as_python_and_as_json():
    sch = grouped()
    sch.unroll(sch.get_loops("P1")[0])
    assert "with sch.group('P0', 'X1', repeats=['P1', 'P2']) as part:\n    part." in str(sch.trace)
    from_python, from_json = (Schedule(tir.parse(network(3))) for _ in range(2))
    exec(str(sch.trace), {"sch": from_python})
    Trace.from_json(sch.trace.to_json()).apply(from_json)
    assert from_python.program == from_json.program == sch.program
    with pytest.raises(tir.ScheduleError, match="each group must end"):
        Trace.from_json(sch.trace.to_json().replace("end_group", "group"))


@pytest.mark.parametrize(
    ("edit", "repeats", "message"),
    [
        (("P1[i, j] / 64", "P1[i, j] / 32"), ["P1"], "from block P1 on differ"),
        (("X1[i, j] + P1", "X0[i, j] + P1"), ["P1"], "from block P1 on differ"),
        (("jo[i, j] = X3", "jo[i, j] = P1"), ["P1"], "from block P1 on differ"),
        (("", ""), ["X1"], "needs 2 nests of its own, which block X1 does not start"),
        (("", ""), ["P2", "P1"], "must be in order"),
        (("", ""), "P1", "repeats is a list of blocks"),
        (("", ""), ["P7"], "no block named 'P7'"),
    ],
)
def test_groups_that_are_not_equal_are_refused(edit, repeats, message):
    sch = Schedule(tir.parse(network(3).replace(*edit)))
    with pytest.raises(tir.ScheduleError, match=message), sch.group("P0", "X1", repeats):
        pass


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda _, part: part.transform_layout("X1", lambda i, j: (j, i)), "keep their layouts"),
        (lambda sch, _: sch.unroll(sch.get_loops("jo")[0]), "take steps on the part"),
        (lambda _, part: part.group("P0", "P0").__enter__(), "groups do not nest"),
        (lambda _, part: part.compute_inline("X1"), "X1"),
    ],
)
def test_a_group_that_is_refused_changes_nothing(step, message):
    sch = Schedule(program := tir.parse(network(3)))
    with sch.attempt() as tried, sch.group("P0", "X1", ["P1"]) as part:
        padded(part)
        step(sch, part)
    assert message in str(tried.refusal) and sch.program is program and not sch.trace


def test_a_part_may_not_read_what_the_whole_has_not_written():
    sch = Schedule(
        tir.parse("""
def f(A: f32[8], B: f32[4]):
    T = tir.alloc(f32[8])
    for i in range(4):
        T[2 * i] = A[i]
    for i in range(4):
        B[i] = T[2 * i]""")
    )
    groups = groups_named(sch.program, "B", "B", [])
    wider = tir.parse("""
def f(B: f32[4], T: f32[8]):
    C = tir.alloc(f32[8])
    for i in range(8):
        C[i] = T[i]
    for i in range(4):
        B[i] = C[2 * i]""")
    with pytest.raises(tir.ScheduleError, match=r"reads T\[1\], which nothing has written"):
        gate.prove_regrouped(with_copies(groups, wider)[0], groups, wider)


def test_the_gate_refuses_a_faulty_copy():
    before = tir.parse(network(2))
    groups = groups_named(before, "P0", "X1", ["P1"])
    padded(part := Schedule(groups[0].program))
    after, _ = with_copies(groups, part.program)
    gate.prove_regrouped(after, groups, part.program)

    def with_loads(change):
        for block, _ in paths(after.body):
            if isinstance(block, Block):
                yield swap(after, block, rewrite(block, change, Load))

    def other_layer(load):
        return replace(load, indices=(0, *load.indices[1:])) if load.buffer == "W" else None

    def other_buffer(load):
        return replace(load, buffer="P0_pad") if load.buffer == "P1_pad" else None

    planted = [program for _, program in faults(before, after)]
    planted += [*with_loads(other_layer), *with_loads(other_buffer)]
    planted = [program for program in planted if program != after]
    assert len(planted) > 50
    for program in planted:
        with pytest.raises(tir.ScheduleError):
            gate.prove_regrouped(program, groups, part.program)


def test_rules_see_each_kind_of_layer_once():
    few, many = (auto_schedule(tir.parse(network(layers))) for layers in (25, 50))
    assert len(few.trace) == len(many.trace)
    assert len(list(find(many.program.body, Block))) > 100
    validate(few.program, tir.parse(network(25)))


def test_a_long_run_with_no_product_is_cut_into_equal_groups():
    layer = """
    P{n} = tir.alloc(f32[5])
    X{next} = tir.alloc(f32[5, 6])
    for i in range(5):
        P{n}[i] = tir.max(X{n}[i, j] + W[{n}, i, j] for j in range(6))
    for i, j in tir.grid(5, 6):
        X{next}[i, j] = X{n}[i, j] - P{n}[i]"""
    sch = auto_schedule(tir.parse(network(40, layer)))
    groups = [step for step in sch.trace if step.name == "group"]
    assert len(groups) == 2 and len(dict(groups[0].keywords)["repeats"]) == 3


def test_attention_is_not_cut_and_keeps_its_assumption():
    layer = """
    S{n} = tir.alloc(f32[200, 200])
    top{n} = tir.alloc(f32[200])
    total{n} = tir.alloc(f32[200])
    X{next} = tir.alloc(f32[200, 8])
    for i, j in tir.grid(200, 200):
        S{n}[i, j] = tir.sum(X{n}[i, k] * K[{n}, j, k] for k in range(8))
    for i in range(200):
        top{n}[i] = tir.max((S{n}[i, j] if j <= i else -tir.inf) for j in range(200))
    for i in range(200):
        total{n}[i] = tir.sum({weight} for j in range(200))
    for i, d in tir.grid(200, 8):
        X{next}[i, d] = tir.sum({weight} / total{n}[i] * V[{n}, j, d] for j in range(200))"""
    layer = layer.replace("{weight}", "tir.exp((S{n}[i, j] if j <= i else -tir.inf) - top{n}[i])")
    body = "".join(layer.format(n=n, next=n + 1) for n in range(13))
    program = tir.parse(f"""
def f(X0: f32[200, 8], K: f32[13, 200, 8], V: f32[13, 200, 8], Y: f32[8]):{body}
    for d in range(8):
        Y[d] = X13[150, d]""")
    sch = auto_schedule(program)
    assert {"fuse_reductions", "skip_neutral"} <= {step.name for step in sch.trace}
    assert "V" in sch.program.finite

    rng = np.random.default_rng(0)
    first = x = rng.standard_normal((200, 8), np.float32)
    keys, values = rng.standard_normal((2, 13, 200, 8), np.float32)
    for key, value in zip(keys, values, strict=True):
        weights = np.exp(x.astype(float) @ key.T) * np.tri(200)
        x = weights @ value / weights.sum(1, keepdims=True)
    got = build(sch.program)(first, keys, values)
    np.testing.assert_allclose(got, x[150], atol=1e-5)
