import jax
import jax.numpy as jnp
import numpy as np

import tir
from tir.codegen import build
from tir.schedule import auto_schedule


def weights(q, keys):
    return jax.nn.softmax(jnp.where(jnp.tri(5, dtype=bool), q @ keys.T, -jnp.inf))


q, keys = np.random.default_rng(0).standard_normal((2, 5, 8), np.float32)
program = tir.from_jax(weights, q, keys)
assert np.allclose(build(auto_schedule(program, "c").program)(q, keys), weights(q, keys), atol=1e-6)
print(program)
