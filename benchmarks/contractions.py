"""Contractions that are no plain matmul, beside the faster of NumPy and PyTorch.

All allocate their result.
"""

import statistics
from functools import partial

import timing

import numpy as np
import torch

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

# From the benchmark of Springer and Bientinesi's TCCG, with the extent of every axis.
EINSUMS = {
    "ikl,ljk->ij": 158,
    "ilk,jl->ijk": 158,
    "imjn,lnkm->ijkl": 31,
    "pa,pqrs->aqrs": 44,
    "cbdka,kj->adbjc": 20,
    "ijmb,mkac->abcijk": 12,
}
CONVOLUTION = """
def convolution(A: f32[64, 58, 58], W: f32[64, 64, 3, 3], B: f32[64, 56, 56]):
    for o, y, x in tir.grid(64, 56, 56):
        B[o, y, x] = tir.sum(
            W[o, c, r, s] * A[c, y + r, x + s]
            for c in range(64) for r in range(3) for s in range(3)
        )
"""


def measured(program: tir.Program, arrays: list[np.ndarray], *peers: timing.Run) -> float:
    kernel = build(auto_schedule(program).program)
    np.testing.assert_allclose(kernel(*arrays), np.asarray(peers[0]()), atol=1e-2)
    return timing.speedup(partial(kernel, *arrays), *peers)


def einsum(spec: str, extent: int) -> float:
    a, b = (random(*[extent] * len(term)) for term in spec.partition("->")[0].split(","))
    return measured(
        tir.einsum(spec, tir.f32[a.shape], tir.f32[b.shape]),
        [a, b],
        lambda: np.ascontiguousarray(np.einsum(spec, a, b, optimize=True)),
        lambda: torch.einsum(spec, torch.from_numpy(a), torch.from_numpy(b)).contiguous(),
    )


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def main() -> None:
    torch.set_num_threads(timing.THREADS)
    ratios = {spec: einsum(spec, extent) for spec, extent in EINSUMS.items()}
    print(*(f"{spec} at {EINSUMS[spec]}: {ratio:.2f}" for spec, ratio in ratios.items()), sep="\n")
    print(f"geometric mean: {statistics.geometric_mean(ratios.values()):.2f} x the faster peer")
    a, b = random(2, 4096, 13, 13)
    ratio = measured(
        tir.einsum("bik,bkj->bij", tir.f32[a.shape], tir.f32[b.shape]),
        [a, b],
        partial(np.matmul, a, b),
    )
    print(f"4096 matmuls of 13^3: {ratio:.2f} x NumPy")
    a, w = random(64, 58, 58), random(64, 64, 3, 3)
    ratio = measured(
        tir.parse(CONVOLUTION),
        [a, w],
        partial(torch.nn.functional.conv2d, torch.from_numpy(a), torch.from_numpy(w)),
    )
    print(f"3x3 convolution of 64 channels at 56x56: {ratio:.2f} x torch")


if __name__ == "__main__":
    main()
