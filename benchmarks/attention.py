"""Attention from JAX, by `auto_schedule`, beside PyTorch's `scaled_dot_product_attention`."""

import math
import statistics
from functools import partial

import timing

import jax
import jax.numpy as jnp
import numpy as np
import torch

import tir
from tir.codegen import Kernel, build
from tir.schedule import auto_schedule

# Heads, queries, keys, and the size of a head.
SHAPES = [
    (12, 197, 197, 64),
    (12, 1023, 1023, 64),
    (8, 2048, 2048, 128),
    (16, 333, 777, 80),
    (32, 1, 2047, 128),
]
MASKS = ("none", "keys", "causal", "full")
MASKS_OF_ONE_QUERY = ("none", "keys")


def compiled(mask: str, *arrays: np.ndarray) -> Kernel:
    def attention(q: jax.Array, k: jax.Array, v: jax.Array, keep: jax.Array) -> jax.Array:
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if mask == "none":
            kept = True
        elif mask == "causal":
            kept = jnp.tril(jnp.ones(scores.shape[-2:], bool))
        else:
            kept = keep
        return jax.nn.softmax(jnp.where(kept, scores, -jnp.inf)) @ v

    return build(auto_schedule(tir.from_jax(attention, *arrays)).program)


def inputs(mask: str, heads: int, queries: int, keys: int, depth: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    operands = [
        rng.standard_normal((1, heads, length, depth), np.float32)
        for length in (queries, keys, keys)
    ]
    rows = queries if mask == "full" else 1
    keep = rng.random((1, 1, rows, keys)) < 0.85
    return [*operands, keep]


def speedup(mask: str, shape: tuple[int, int, int, int]) -> float:
    arrays = inputs(mask, *shape)
    ours = partial(compiled(mask, *arrays), *arrays)
    *operands, keep = map(torch.from_numpy, arrays)
    options = {"none": {}, "causal": {"is_causal": True}}.get(mask, {"attn_mask": keep})
    peer = partial(torch.nn.functional.scaled_dot_product_attention, *operands, **options)
    np.testing.assert_allclose(ours(), peer(), atol=2e-5)
    return timing.speedup(ours, peer)


def main() -> None:
    torch.set_num_threads(timing.THREADS)
    ratios = []
    for shape in SHAPES:
        queries = shape[1]
        masks = MASKS if queries > 1 else MASKS_OF_ONE_QUERY
        by_mask = {mask: speedup(mask, shape) for mask in masks}
        figures = [f"{mask} {ratio:.2f}" for mask, ratio in by_mask.items()]
        print(" x ".join(map(str, shape)), *figures, sep=", ", flush=True)
        ratios += by_mask.values()
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f} x torch")
    for length in (1000, 10_000):
        kernel = compiled("causal", *inputs("causal", 12, length, length, 64))
        print(f"scratch at {length}: {kernel.scratch_bytes()} bytes")


if __name__ == "__main__":
    main()
