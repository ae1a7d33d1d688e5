"""Contractions that are no plain matmul, beside the faster of NumPy and PyTorch.

All allocate their result.
"""

import re
import statistics
from functools import partial

import timing

import numpy as np
import torch

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

# Kinds of contraction from Springer and Bientinesi's TCCG, with the extent of every axis.
KINDS = {
    "imn,jmn->ij": 158,
    "ikm,jm->ijk": 158,
    "ikmn,jmn->ijk": 44,
    "ijmn,klmn->ijkl": 31,
    "ijkm,lm->ijkl": 44,
    "abcdm,em->abcde": 20,
    "abcm,ijkm->abcijk": 12,
}
ORDERS = 6  # of each kind
CONVOLUTION = """
def convolution(A: f32[64, 58, 58], W: f32[64, 64, 3, 3], B: f32[64, 56, 56]):
    for o, y, x in tir.grid(64, 56, 56):
        B[o, y, x] = tir.sum(
            W[o, c, r, s] * A[c, y + r, x + s]
            for c in range(64) for r in range(3) for s in range(3)
        )
"""


def speedup(program: tir.Program, arrays: list[np.ndarray], *peers: timing.Run) -> float:
    kernel = build(auto_schedule(program).program)
    np.testing.assert_allclose(kernel(*arrays), np.asarray(peers[0]()), atol=1e-2)
    return timing.speedup(partial(kernel, *arrays), *peers)


def einsum(spec: str, extent: int) -> float:
    left, right = spec.partition("->")[0].split(",")
    a, b = random(*[extent] * len(left)), random(*[extent] * len(right))
    return speedup(
        tir.einsum(spec, tir.f32[a.shape], tir.f32[b.shape]),
        [a, b],
        lambda: np.ascontiguousarray(np.einsum(spec, a, b, optimize=True)),
        lambda: torch.einsum(spec, torch.from_numpy(a), torch.from_numpy(b)).contiguous(),
    )


def shuffled(spec: str, rng: np.random.Generator) -> str:
    """The same contraction, with the axes of each operand and of the result in a random order."""
    return re.sub(r"\w+", lambda axes: "".join(rng.permutation(list(axes[0]))), spec)


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def batch_of_small_matmuls() -> float:
    a, b = random(2, 4096, 13, 13)
    program = tir.einsum("bik,bkj->bij", tir.f32[a.shape], tir.f32[b.shape])
    return speedup(program, [a, b], partial(np.matmul, a, b))


def convolution() -> float:
    a, w = random(64, 58, 58), random(64, 64, 3, 3)
    peer = partial(torch.nn.functional.conv2d, torch.from_numpy(a), torch.from_numpy(w))
    return speedup(tir.parse(CONVOLUTION), [a, w], peer)


def main() -> None:
    torch.set_num_threads(timing.THREADS)
    rng, everything = np.random.default_rng(0), []
    for kind, extent in KINDS.items():
        ratios = {
            spec: einsum(spec, extent) for spec in (shuffled(kind, rng) for _ in range(ORDERS))
        }
        mean, worst = (
            statistics.geometric_mean(ratios.values()),
            min(ratios, key=ratios.__getitem__),
        )
        print(f"{kind} at {extent}: {mean:.2f}, worst {ratios[worst]:.2f} ({worst})", flush=True)
        everything += ratios.values()
    mean = statistics.geometric_mean(everything)
    print(f"geometric mean {mean:.2f} x the faster peer, worst {min(everything):.2f}")
    print(f"4096 matmuls of 13^3: {batch_of_small_matmuls():.2f} x NumPy")
    print(f"3x3 convolution of 64 channels at 56x56: {convolution():.2f} x torch")


if __name__ == "__main__":
    main()
