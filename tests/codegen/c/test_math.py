import shutil

import numpy as np
import pytest
from plain_python import WORDS, schedule

from tir.codegen import build

NAMES = "exp2 log2 expm1 log log1p sigmoid tanh erf sqrt rsqrt".split()
TINY = float(np.finfo(np.float32).tiny)


def vector_kernel(dtype):
    outputs = ", ".join(f"{name}: {dtype}[N]" for name in NAMES)
    sch = schedule(
        f"def f(X: {dtype}[N], {outputs}):\n"
        + "".join(
            f"    for i in range(N):\n        {name}[i] = tir.{name}(X[i])\n" for name in NAMES
        )
    )
    for name in NAMES:
        sch.vectorize(sch.get_loops(name)[0])
    kernel = build(sch.program)
    assert not any(f"__builtin_{name}" in kernel.source for name in NAMES)
    return kernel


def assert_within(ulps, kernel, x):
    with np.errstate(all="ignore"):
        for name, got in zip(NAMES, kernel(x), strict=True):
            exact = getattr(WORDS, name)(x.astype(np.float64))
            rounded = exact.astype(x.dtype)
            is_special = ~np.isfinite(rounded) | (exact == 0)
            np.testing.assert_array_equal(got[is_special], rounded[is_special], err_msg=name)
            assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all(), name
            allowed = np.where(
                abs(exact) < TINY, TINY, ulps * np.spacing(abs(rounded)).astype(np.float64)
            )
            wrong = ~(abs(got - exact) <= allowed) & ~is_special & np.isfinite(allowed)
            assert not wrong.any(), (
                f"{name}({x[wrong][0]!r}) is {got[wrong][0]!r}, not {exact[wrong][0]!r}"
            )


@pytest.mark.parametrize("command", ["cc", "clang"])
def test_vector_functions_are_within_4_ulp(monkeypatch, command):
    if not shutil.which(command):
        pytest.skip(f"there is no {command}")
    monkeypatch.setenv("CC", command)
    edges = np.array(
        [
            0,
            1e-45,
            TINY,
            0.5**0.5,
            1,
            4,
            10,
            20,
            88.72284,
            89,
            126,
            127.5,
            128,
            149,
            2**22,
            3.4e38,
            np.inf,
        ],
        np.float32,
    ).view(np.int32)
    near = (edges[:, None] + np.arange(-40, 41, dtype=np.int32)).ravel().view(np.float32)
    patterns = np.arange(0, 2**32, 16411).astype(np.uint32).view(np.float32)
    kernel = vector_kernel("f32")
    assert_within(
        4,
        kernel,
        np.concatenate([patterns, near, -near, np.linspace(-10, 10, 200_001, dtype=np.float32)]),
    )
    whole = np.arange(-126, 128, dtype=np.float32)
    assert np.array_equal(kernel(whole)[0], 2 ** whole.astype(np.float64))
    exponents = np.arange(-149, 128)
    assert np.array_equal(kernel(np.ldexp(np.float32(1), exponents))[1], exponents)


def test_vector_functions_on_every_f16():
    assert_within(1, vector_kernel("f16"), np.arange(2**16, dtype=np.uint16).view(np.float16))
