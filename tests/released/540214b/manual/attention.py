import jax
import jax.numpy as jnp
import numpy as np

import tir
from tir.codegen import build
from tir.schedule import auto_schedule, find_attention


def attention(q, k, v):
    scores = 30 * jnp.tanh(q @ k.mT / 120)
    return jax.nn.softmax(jnp.where(jnp.tri(101, dtype=bool), scores, -1e30)) @ v


q, k, v = np.random.default_rng(0).standard_normal((3, 2, 101, 16), np.float32)
program = tir.from_jax(attention, q, k, v)
kernel = build(auto_schedule(program).program)
np.testing.assert_allclose(kernel(q, k, v), attention(q, k, v), atol=1e-5)
print(find_attention(program))

print(find_attention(tir.from_jax(lambda q, k, v: jax.nn.softmax(q @ k.mT, axis=1) @ v, q, k, v))[0].refusal)
