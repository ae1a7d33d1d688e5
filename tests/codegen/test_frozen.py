import pickle

import numpy as np
import pytest

import tir
from tir.codegen import build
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
