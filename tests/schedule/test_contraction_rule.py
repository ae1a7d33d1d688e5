import numpy as np
import pytest
from plain_python import MATMUL, TYPES, random_array, schedule

import tir
from tir.codegen import build
from tir.codegen.c.host import host_cpu
from tir.schedule import Schedule, auto_schedule


def einsum_text(spec, dtype, adds):
    left, right, out = spec.replace("->", ",").split(",")
    head = ", ".join(
        f"{name}: {dtype}[{', '.join(axes.upper())}]"
        for name, axes in zip("XYZ", (left, right, out), strict=True)
    )
    term, target = f"X[{', '.join(left)}] * Y[{', '.join(right)}]", f"Z[{', '.join(out)}]"
    statement = (
        f"for k in range(K): {target} += {term}"
        if adds
        else f"{target} = tir.sum({term} for k in range(K))"
    )
    return (
        f"def f({head}):\n for {', '.join(out)} in tir.grid({', '.join(out.upper())}):\n "
        f" {statement}"
    )


def assert_contracts(kernel, spec, dtype, adds, sizes):
    rng = np.random.default_rng(0)
    x, y, z = (
        random_array(rng, TYPES[dtype], [sizes[axis.upper()] for axis in axes])
        for axes in spec.replace("->", ",").split(",")
    )
    want = np.einsum(spec, x, y, optimize=True) + adds * z
    kernel(x, y, z)
    np.testing.assert_array_equal(z, want, str(sizes))  # sums of eighths are exact


@pytest.mark.parametrize(
    ("spec", "dtype", "adds", "shape", "threads"),
    [
        ("mk,kn->mn", "f32", False, (127, 127, 127), 1),
        ("mk,kn->mn", "f32", False, (131, 1100, 901), 4),
        ("mk,kn->mn", "f64", True, (70, 301, 530), 3),
        ("km,kn->mn", "f32", False, (96, 320, 64), 2),
        ("mk,nk->mn", "f64", False, (67, 290, 33), 1),
        ("km,nk->nm", "f32", True, (45, 50, 19), 1),
        ("mk,kn->mn", "f32", False, (1, 1001, 515), 2),
        ("mk,kn->mn", "f64", True, (13, 70, 29), 1),
        ("mk,nk->mn", "f32", False, (5, 333, 517), 2),
        ("mk,kn->mn", "f32", False, (200, 2, 65), 1),
        ("mk,kn->mn", "f32", False, (1, 1, 1), 1),
        ("mk,k->m", "f32", False, (77, 0, 101), 1),
        ("bmk,bkn->bmn", "f32", False, (50, 70, 90), 2),
    ],
    ids=str,
)
def test_fixed_sizes(monkeypatch, spec, dtype, adds, shape, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    sizes = {
        name: value for name, value in zip("MNKB", (*shape, 2), strict=True) if name.lower() in spec
    }
    sch = auto_schedule(tir.parse(einsum_text(spec, dtype, adds)).specialize(**sizes), "c")
    assert "tir.vectorized" in str(sch.program) and ("tir.parallel" in str(sch.program)) == (
        threads > 1
    )
    assert_contracts(build(sch.program), spec, dtype, adds, sizes)


@pytest.mark.parametrize(
    ("spec", "adds", "threads"), [("mk,kn->mn", False, 1), ("mk,nk->mn", True, 2)]
)
def test_one_kernel_for_all_sizes(monkeypatch, spec, adds, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    program = tir.parse(einsum_text(spec, "f32", adds))
    sch, replayed = auto_schedule(program), Schedule(program)
    exec(str(sch.trace), {"sch": replayed})
    assert "tir.vectorized" in str(sch.program) and replayed.program == sch.program == tir.parse(
        str(sch.program)
    )
    kernel = build(sch.program)
    for shape in [
        (1, 1, 1),
        (0, 3, 3),
        (3, 0, 3),
        (20, 20, 0),
        (7, 33, 5),
        (1030, 17, 3),
        (13, 1100, 1030),
    ]:
        assert_contracts(kernel, spec, "f32", adds, dict(zip("MNK", shape, strict=True)))


@pytest.mark.parametrize("shape", [(0, 40, 40), (40, 0, 40), (40, 40, 0)], ids=str)
def test_a_fixed_size_of_zero(shape):
    sizes = dict(zip("MNK", shape, strict=True))
    assert_contracts(
        build(auto_schedule(tir.parse(MATMUL).specialize(**sizes)).program),
        "mk,kn->mn",
        "f32",
        False,
        sizes,
    )


def test_scratch_is_a_few_panels():
    kernel = build(auto_schedule(tir.parse(MATMUL).specialize(M=4096, N=4096, K=4096)).program)
    assert 0 < kernel.scratch_bytes() < host_cpu().threads * 16 * 2**20


def test_what_is_no_contraction_keeps_its_meaning():
    sch = schedule("def f(A: f32[N]):\n for i in range(1, N):\n  A[i] += A[i - 1]")
    a = np.arange(20, dtype=np.float32)
    build(auto_schedule(sch.program).program)(a)
    np.testing.assert_array_equal(a, np.arange(20).cumsum())
