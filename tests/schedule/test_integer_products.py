"""Products of narrow integers by the CPU's instructions."""

import re
from dataclasses import replace

import numpy as np
import pytest
from plain_python import TYPES

import tir
from tir.codegen import as_target, build, validate
from tir.schedule import auto_schedule

V4 = as_target("c:x86-64-v4")
CPUS = {
    "avx2": as_target("c:x86-64-v3"),
    "avx512": V4,
    "vnni": replace(V4, instructions=V4.instructions | {"avx512vnni"}),
}


@pytest.mark.parametrize(
    ("cpu", "left", "right", "spec", "rows", "intrinsic"),
    [
        ("avx2", "u8", "i8", "ik,kj->ij", 13, "dot_i16i8_n"),
        ("avx2", "i8", "u8", "ik,jk->ij", 9, "dot_i16i16_t"),
        ("avx2", "i16", "i16", "ik,kj->ij", tir.sizes("M")[0], "dot_i16i16_n"),
        ("avx512", "i8", "i8", "ik,jk->ij", 13, "dot_i16i8_t"),
        ("vnni", "i8", "i8", "ik,kj->ij", 13, "dot_i16i8_n"),
        ("avx2", "u16", "i8", "ik,kj->ij", 13, None),
    ],
)
def test_the_ends_of_each_type_give_exact_sums(cpu, left, right, spec, rows, intrinsic):
    """The schedule runs on this machine's CPU, in plain code if that lacks the instruction."""
    shape = (71, 37) if "kj" in spec else (37, 71)
    operands = getattr(tir, left)[rows, 71], getattr(tir, right)[shape]
    program = tir.einsum(spec, *operands, out_dtype=tir.i32)
    scheduled = auto_schedule(program, CPUS[cpu]).program
    assert set(re.findall(r"dot_\w+", str(scheduled))) == {intrinsic} - {None}

    kernel, rng = build(scheduled), np.random.default_rng(0)
    height = rows if isinstance(rows, int) else 11
    x, w = (
        rng.choice(np.array([limits.min, limits.max, 1], limits.dtype), size)
        for limits, size in [(np.iinfo(TYPES[left]), (height, 71)), (np.iinfo(TYPES[right]), shape)]
    )
    want = np.einsum(spec, x.astype(np.int64), w.astype(np.int64)).astype(np.int32)
    np.testing.assert_array_equal(kernel(x, w), want)
    validate(scheduled, program)


def test_a_result_whose_vectors_run_down_its_columns():
    program = tir.einsum("ik,kj->ji", tir.i16[9, 40], tir.u8[40, 17], out_dtype=tir.i32)
    validate(auto_schedule(program, CPUS["avx2"]).program, program)
