"""Compares programs from JAX with JAX itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import tir
from tir.codegen import build
from tir.schedule import auto_schedule


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def check(fn, *args, rtol=1e-5, atol=1e-5, scheduled=False):
    """Compares with JAX, in the interpreter and compiled."""
    program, expected = tir.from_jax(fn, *args), jax.tree.leaves(jax.jit(fn)(*args))
    assert tir.parse(str(program)) == program
    kernel = build(auto_schedule(program, "c").program if scheduled else program)
    for run in (functools.partial(tir.interpret, program), kernel):
        results = run(*jax.tree.leaves(args))
        for at, (got, want) in enumerate(
            zip(jax.tree.leaves(results), map(np.asarray, expected), strict=True)
        ):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if jnp.issubdtype(want.dtype, jnp.floating):
                np.testing.assert_allclose(
                    got.astype(float), want.astype(float), rtol, atol, err_msg=f"result {at}"
                )
            else:
                np.testing.assert_array_equal(got, want, err_msg=f"result {at}")
    return program


def temporaries(program):
    return [buffer.name for buffer in program.temporaries]
