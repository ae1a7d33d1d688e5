"""Float32 matmuls by `auto_schedule`, specialized and with symbolic sizes, beside the faster of
NumPy (OpenBLAS) and PyTorch (MKL on x86).
"""

import statistics
from functools import partial

import timing

import numpy as np
import torch

import tir
from tir.codegen import Kernel, build
from tir.schedule import auto_schedule

MATMUL = tir.parse("""
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
""")
# M, N and K.
SHAPES = [
    *((n, n, n) for n in (127, 509, 600, 1024, 2047)),
    (197, 3072, 768),
    (197, 768, 3072),
    (128, 50257, 768),
    (7, 2304, 768),
]


def specialized(m: int, n: int, k: int) -> Kernel:
    return build(auto_schedule(MATMUL.specialize(M=m, N=n, K=k)).program)


def main() -> None:
    symbolic = build(auto_schedule(MATMUL).program)
    rng = np.random.default_rng(0)
    speedups = []
    print("M x N x K | GFLOP/s | x the faster peer | symbolic / specialized")
    for m, n, k in SHAPES:
        a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
        kernel = specialized(m, n, k)
        for checked in (kernel, symbolic):
            np.testing.assert_allclose(checked(a, b), a @ b, atol=2e-5 * k**0.5)
        runs = [partial(function, a, b, c) for function in (kernel, np.matmul, symbolic)]
        x, y, z = map(torch.from_numpy, (a, b, c))
        rounds = timing.in_turns(*runs, partial(torch.mm, x, y, out=z))
        own_times, numpy_times, symbolic_times, torch_times = np.transpose(rounds)
        gflops = 2e-9 * m * n * k / np.median(own_times)
        speedup = np.median(np.minimum(numpy_times, torch_times) / own_times)
        symbolic_speed = np.median(own_times / symbolic_times)
        print(f"{m} x {n} x {k} | {gflops:.0f} | {speedup:.2f} | {symbolic_speed:.2f}")
        speedups.append(speedup)
    mean = statistics.geometric_mean(speedups)
    print(f"geometric mean: {mean:.2f} x the faster peer, worst {min(speedups):.2f}")
    scratch_bytes = specialized(4096, 4096, 4096).scratch_bytes()
    print(f"scratch for 4096^3: {scratch_bytes / timing.THREADS / 2**20:.1f} MiB a thread")


if __name__ == "__main__":
    main()
