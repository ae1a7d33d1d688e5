"""Kernels for CPUs that may not be at hand."""

import pickle
import platform
from dataclasses import replace

import numpy as np
import pytest

import tir
from tir.codegen import Kernel, as_target, build, validate
from tir.codegen.c.host import compiler_for
from tir.codegen.targets import runs_here
from tir.schedule import TuningError, auto_schedule, tune

PRODUCT = tir.einsum("ik,kj->ij", tir.f32[9, 5], tir.f32[5, 35])
DOUBLE = tir.parse(
    "def double(A: f32[N], B: f32[N]):\n for i in tir.vectorized(N):\n  B[i] = 2 * A[i]"
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")


@pytest.mark.parametrize(
    ("name", "vector", "flag"),
    [
        ("c:x86-64-v3", "f32x8", "-march=x86-64-v3"),
        ("c:x86-64-v4", "f32x16", "-march=x86-64-v4"),
        ("c:neoverse-n1", "f32x4", "-mcpu=neoverse-n1"),
    ],
)
def test_a_named_cpu_is_scheduled_validated_and_exported(name, vector, flag, tmp_path):
    program = auto_schedule(PRODUCT, name).program
    assert validate(program, lambda a, b: a @ b, name).target.startswith(name)
    kernel = build(program, name)
    assert f"{vector}_fma" in kernel.source
    exported = kernel.export(tmp_path)
    assert flag in exported.flags and flag in exported.header.read_text()
    assert not any("native" in flag for flag in exported.flags)


@on_x86
def test_instructions_that_this_cpu_lacks_are_never_used(monkeypatch):
    monkeypatch.setenv("CC", "cc -march=x86-64-v2")
    wide = as_target("c:x86-64-v4")
    understated = replace(wide, instructions=frozenset())
    for target in (wide, understated, as_target("c:apple-m1")):
        assert not runs_here(target) and not compiler_for(target).defines("__AVX__")
    assert runs_here(as_target("c:x86-64-v2"))
    report = validate(DOUBLE, lambda a: 2 * a, wide, [{"N": 37}])
    assert report.target == "c:x86-64-v4 (with this CPU's instructions)"


def test_a_cpu_that_is_not_at_hand_cannot_be_tuned_for():
    other = "c:neoverse-n1" if platform.machine() == "x86_64" else "c:x86-64-v3"
    with pytest.raises(TuningError, match=f"tuning for {other} .* this CPU lacks some"):
        tune(PRODUCT, other, progress=False)


def test_a_target_of_ones_own_stays_with_its_kernel():
    narrow = replace(as_target("c"), vector_bytes=16, threads=1)
    kernel = pickle.loads(pickle.dumps(build(DOUBLE, narrow)))
    assert kernel.target == narrow and "f32x4" in kernel.source
    assert kernel(np.ones(7, np.float32)).tolist() == [2] * 7


def test_every_kernel_is_a_kernel():
    plain = Kernel(DOUBLE)
    assert plain.target == as_target("c") and not hasattr(plain, "module")
    assert plain(np.ones(3, np.float32)).tolist() == [2, 2, 2]
    emulated = build(auto_schedule(PRODUCT, "cuda:sm_80").program, "cuda:sm_80", emulate=True)
    assert isinstance(emulated, Kernel) and emulated.target == as_target("cuda:sm_80")


@pytest.mark.parametrize("name", ["c:pentium", "cuda:sm_75", None])
def test_an_unknown_target(name):
    with pytest.raises(tir.BuildError, match=f"no target {name!r}; .* 'c:x86-64-v3'"):
        build(DOUBLE, name)
