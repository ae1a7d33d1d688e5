import numpy as np
import pytest

import tir
from tir import f32
from tir.codegen import build, validate
from tir.schedule import Schedule, auto_schedule

TABLE = np.arange(35, dtype=np.float32).reshape(7, 5) / 3


@tir.program
def weighted(A: f32[20, 7], B: f32[20, 5]):
    W = tir.constant(f32[7, 5], TABLE)
    Shift = tir.constant(tir.i16[5], [1, -2, 3, 4, 5])
    for i, j in tir.grid(20, 5):
        B[i, j] = tir.sum(A[i, k] * W[k, j] for k in range(7)) + Shift[j]


@pytest.mark.parametrize("target", ["c", "cuda:sm_80"])
def test_constants_travel_with_the_program(target):
    program = tir.parse(str(auto_schedule(weighted, target).program))
    a = np.random.default_rng(0).standard_normal((20, 7), np.float32)
    for result in (tir.interpret(program, a), build(program, target, emulate=True)(a)):
        np.testing.assert_allclose(result, a @ TABLE + [1, -2, 3, 4, 5], atol=1e-4)
    assert tir.parse(str(weighted)) == weighted


def test_a_constant_is_padded_as_a_copy_and_keeps_its_layout():
    sch = Schedule(weighted)
    sch.pad_for_divisibility({("W", 1): 8})
    validate(sch.program, weighted)
    with pytest.raises(
        tir.ScheduleError, match=r"(?s)W is a constant.*tir.constant\(f32\[7, 5\], \.\.\.\)"
    ):
        sch.transform_layout("W", lambda k, j: (j, k))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("W = tir.constant(f32[2], [1, 2]); W[0] = A[0]", "W is a constant"),
        ("W = tir.constant(f32[2], [1, 2, 3])", "not the elements of a f32"),
        ('W = tir.constant(f32[2], "AAAA")', "not the elements of a f32"),
        ("W = tir.constant(f32[2], [N, 1])", "not the elements of a f32"),
        ("W = tir.constant(f32[N], [1])", "fixed shape"),
        ("T = tir.alloc(f32[2]); tir.assume_finite(T)", "takes arguments"),
    ],
)
def test_mistakes(lines, message):
    with pytest.raises(tir.ProgramError, match=message):
        tir.parse(f"def f(A: f32[N]):\n {lines}")


def test_validate_keeps_infs_out_of_what_is_assumed_finite():
    text = "def f(A: f32[9], B: f32[9]):\n {}\n for i in range(9):\n  B[i] = {}"
    reference = tir.parse(text.format("pass", "A[i] * 0"))
    validate(assuming := tir.parse(text.format("tir.assume_finite(A)", "0")), reference)
    assert tir.parse(str(assuming)) == assuming
    with pytest.raises(tir.ValidationError, match="infs and NaNs"):
        validate(tir.parse(text.format("pass", "0")), reference)


@pytest.mark.parametrize("target", ["c", "cuda:sm_80"])
def test_kernels_that_differ_only_in_constants_share_their_code(target):
    text = "def f(A: i32[2]):\n W = tir.constant(i32[2], {})\n for i in range(2):\n  A[i] = W[i]"
    programs = [tir.parse(text.format(values)) for values in ([1, 2], [3, 4])]
    first, second = (build(program, target, emulate=True) for program in programs)
    assert first._runner.path == second._runner.path
    for _ in range(3):  # later calls take the shortcut
        assert (first().tolist(), second().tolist()) == ([1, 2], [3, 4])
    validate(programs[1], programs[1], target, emulate=True)
