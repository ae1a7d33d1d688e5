import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

import tir
from tir.codegen import as_target, build, validate
from tir.ir.tree import written
from tir.schedule import auto_schedule

SCALED = """
def f(X: f32[M, K], Gain: f32[K], shift: f32, Y: f32[M, K]):
    Root = tir.alloc(f32[K])
    Shifted = tir.alloc(f32[K])
    Reused = tir.alloc(f32[K])
    for k in range(K):
        Root[k] = tir.sqrt(Gain[k])
    for k in range(K):
        Shifted[k] = Root[k] + shift
    for k in range(K):
        Reused[k] = Gain[k]
    for i, k in tir.grid(M, K):
        Y[i, k] = X[i, k] * Shifted[k] + Reused[k]
    for k in range(K):
        Reused[k] = -Root[k]
    for i, k in tir.grid(M, K):
        Y[i, k] += Reused[k]
"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_only_what_needs_nothing_else_runs_once():
    program, x, gain = tir.parse(SCALED), normal(3, 5), np.arange(5, dtype=np.float32)
    kernel, want = build(program, frozen={"Gain": gain}), tir.interpret(program, x, gain, 2)
    gain[:] = 0
    assert written(kernel.program.body) == {"Shifted", "Reused", "Y"}
    for run in kernel, pickle.loads(pickle.dumps(kernel)):
        np.testing.assert_allclose(run(x, 2), want, rtol=1e-6)


@pytest.mark.parametrize("name", ["A", "B"])
def test_a_frozen_operand_is_packed_once(name):
    arrays = {"A": normal(61, 70), "B": normal(70, 90)}
    product = tir.einsum("ik,kj->ij", *(tir.f32[one.shape] for one in arrays.values()))
    want, frozen = arrays["A"] @ arrays["B"], {name: arrays.pop(name)}
    kernel = build(auto_schedule(product, frozen=[name]).program, frozen=frozen)
    (packed,) = kernel.program.constants
    assert len(packed.shape) == 3 and tir.parse(str(kernel.program)) == kernel.program
    np.testing.assert_allclose(kernel(*arrays.values()), want, atol=1e-4)


@pytest.mark.parametrize(
    ("frozen", "message"),
    [
        ({"gain": normal(5)}, "no array argument named 'gain'; did you mean Gain"),
        ({"Y": normal(3, 5)}, "Y cannot be frozen, as the program writes it"),
        ({"Gain": np.ones(5)}, "frozen: argument Gain has dtype f64"),
        (["Gain"], "frozen has an array for each name"),
    ],
)
def test_refusals(frozen, message):
    with pytest.raises(tir.BuildError, match=message):
        build(tir.parse(SCALED), frozen=frozen)


def product(signature, term, extents, before=""):
    return tir.parse(f"""
def f({signature}):
    {before}
    for i, j in tir.grid({extents[0]}, {extents[1]}):
        Y[i, j] = tir.sum({term} for k in range({extents[2]}))
""")


def test_the_next_panel_is_fetched_a_little_at_a_time():
    program = product(
        "X: f32[M, 700], W: f32[90, 700], Y: f32[M, 90]", "X[i, k] * W[j, k]", "M 90 700".split()
    )
    x, w = normal(29, 700), normal(90, 700)
    cpu = replace(as_target("c"), cache_bytes=(2**15, 2**18, 2**22), threads=2)
    sch = auto_schedule(program, cpu, frozen=["W"])
    kernel = build(sch.program, frozen={"W": w})
    assert "prepacked" in sch.explain()
    assert re.search(r"for \(\w+ ki = .*\n *tir_prefetch\(W_global", kernel.source)
    for rows in 29, 3:
        np.testing.assert_allclose(kernel(x[:rows]), x[:rows] @ w.T, atol=1e-3)


def test_few_weights_stay_cached_while_the_rows_pass():
    program = product(
        "X: f32[M, 20], W: f32[90, 20], Y: f32[M, 90]", "X[i, k] * W[j, k]", "M 90 20".split()
    )
    x, w = normal(131, 20), normal(90, 20)
    sch = auto_schedule(program, replace(as_target("c"), threads=2), frozen=["W"])
    assert "prefetch" not in str(sch.program) and "io in tir.parallel" in str(sch.program)
    np.testing.assert_allclose(build(sch.program, frozen={"W": w})(x), x @ w.T, atol=1e-4)


@pytest.mark.parametrize(("rows", "kept"), [(1, [tir.u8, tir.f32]), (40, [tir.f32])])
def test_narrow_weights_stay_narrow_for_few_rows(rows, kept):
    program = product(
        f"X: f32[{rows}, 64], Codes: u8[37, 32], Scales: f32[37, 8], Y: f32[{rows}, 37]",
        "X[i, k] * W[j, k]",
        (rows, 37, 64),
        "W = tir.alloc(f32[37, 64])\n    for j, k in tir.grid(37, 64):\n"
        "        W[j, k] = f32(Codes[j, k // 2] >> k % 2 * 4 & 15) * Scales[j, k // 8]",
    )
    frozen = {"Codes": (normal(37, 32) * 99).astype(int).astype(np.uint8), "Scales": normal(37, 8)}
    kernel, x = (
        build(auto_schedule(program, frozen=frozen).program, frozen=frozen),
        normal(rows, 64),
    )
    assert [one.dtype for one in kernel.program.constants] == kept
    np.testing.assert_allclose(kernel(x), tir.interpret(program, x, *frozen.values()), atol=1e-3)


@pytest.mark.parametrize(("shape", "at"), [((70, 37), "k, j"), ((48, 64), "j, k")])
def test_bytes_are_multiplied_four_at_a_time(shape, at):
    """A CPU that lacks the instruction runs the same schedule with plain code for it."""
    depth, columns = shape if at == "k, j" else shape[::-1]
    signature = f"X: u8[13, {depth}], W: i8{list(shape)}, Y: i32[13, {columns}]"
    program = product(signature, f"i32(X[i, k]) * i32(W[{at}])", (13, columns, depth))
    cpu = as_target("c:x86-64-v4")
    sch = auto_schedule(program, replace(cpu, instructions=cpu.instructions | {"avx512vnni"}))
    assert "dot_u8i8" in str(sch.program)
    x, w = np.full((13, depth), 255, np.uint8), np.full(shape, -128, np.int8)
    np.testing.assert_array_equal(build(sch.program)(x, w), -255 * 128 * depth)
    validate(sch.program, program)
    x, w = (normal(*one.shape).view(np.uint8)[:, ::4].view(one.dtype).copy() for one in (x, w))
    kernel, want = build(sch.program, frozen={"W": w}), tir.interpret(program, x, w)
    assert tir.parse(str(kernel.program)) == kernel.program
    np.testing.assert_array_equal(kernel(x), want)
    np.testing.assert_array_equal(tir.interpret(kernel.program, x), want)


CHAIN = """
def f(X: f32[2, 5, 23, 21], W: f32[32, 5], Taps: f32[3, 32], Y: f32[2, 32, 23, 21]):
    Wide = tir.alloc(f32[966, 32])
    Padded = tir.alloc(f32[2, 25, 21, 32])
    Blurred = tir.alloc(f32[2, 23, 21, 32])
    for p, o in tir.grid(966, 32):
        Wide[p, o] = tir.sum(X[p // 483, c, p // 21 % 23, p % 21] * W[o, c] for c in range(5))
    for n, y, x, o in tir.grid(2, 25, 21, 32):
        Padded[n, y, x, o] = Wide[n * 483 + (y - 1) * 21 + x, o] if 1 <= y < 24 else 0
    for n, y, x, o in tir.grid(2, 23, 21, 32):
        Blurred[n, y, x, o] = tir.sum(Padded[n, y + r, x, o] * Taps[r, o] for r in range(3))
    for n, o, y, x in tir.grid(2, 32, 23, 21):
        Y[n, o, y, x] = Blurred[n, y, x, o]
"""


def test_layers_on_a_large_image_go_strip_by_strip():
    x, frozen = normal(2, 5, 23, 21), {"W": normal(32, 5), "Taps": normal(3, 32)}
    cpu = replace(as_target("c"), cache_bytes=(2**15, 2**17, 2**22), threads=2)
    sch = auto_schedule(tir.parse(CHAIN), cpu, frozen=frozen)
    kernel = build(sch.program, frozen=frozen)
    (nest,) = kernel.program.body
    assert nest.kind == "parallel"
    wide = np.pad(np.einsum("ncyx,oc->noyx", x, frozen["W"]), [(0, 0), (0, 0), (1, 1), (0, 0)])
    want = sum(wide[:, :, r : r + 23] * frozen["Taps"][r, :, None, None] for r in range(3))
    np.testing.assert_allclose(kernel(x), want, atol=1e-4)
