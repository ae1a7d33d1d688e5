"""Float32 matmuls by `auto_schedule`, specialized and with symbolic sizes, beside NumPy."""

import statistics
from functools import partial

import timing

import numpy as np

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

MATMUL = tir.parse("""
def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
""")
SHAPES = [(n, n, n) for n in (127, 509, 600, 1024, 2047)] + [
    (197, 3072, 768),
    (197, 768, 3072),
    (128, 50257, 768),
    (7, 2304, 768),
]


def main() -> None:
    general, rng, ratios = build(auto_schedule(MATMUL).program), np.random.default_rng(0), []
    print("M x N x K | GFLOP/s | x NumPy | symbolic / specialized")
    for m, n, k in SHAPES:
        a, b, c = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (m, n)))
        kernel = build(auto_schedule(MATMUL.specialize(M=m, N=n, K=k)).program)
        for one in (kernel, general):
            np.testing.assert_allclose(one(a, b), a @ b, atol=2e-5 * k**0.5)
        rounds = timing.in_turns(*(partial(run, a, b, c) for run in (kernel, np.matmul, general)))
        ratios.append(statistics.median(peer / own for own, peer, _ in rounds))
        rate = 2e-9 * m * n * k / statistics.median(own for own, _, _ in rounds)
        print(
            f"{m} x {n} x {k} | {rate:.0f} | {ratios[-1]:.2f} |"
            f" {statistics.median(own / other for own, _, other in rounds):.2f}"
        )
    print(
        f"geometric mean: {statistics.geometric_mean(ratios):.2f} x NumPy on {timing.THREADS}"
        " thread(s)"
    )
    scratch = build(
        auto_schedule(MATMUL.specialize(M=4096, N=4096, K=4096)).program
    ).scratch_bytes()
    print(f"scratch for 4096^3: {scratch / timing.THREADS / 2**20:.1f} MiB a thread")


if __name__ == "__main__":
    main()
