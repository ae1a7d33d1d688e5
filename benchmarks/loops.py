"""Programs that are no contraction, by `auto_schedule`, beside PyTorch or beside a copy of the same
bytes.
"""

from functools import partial

import timing

import numpy as np
import torch

import tir
from tir.codegen import build, validate
from tir.schedule import auto_schedule

SOFTMAX = """
def softmax(A: f32[M, N], B: f32[M, N]):
    Max = tir.alloc(f32[M])
    Exp = tir.alloc(f32[M, N])
    Sum = tir.alloc(f32[M])
    for i in range(M):
        Max[i] = tir.max(A[i, k] for k in range(N))
    for i, j in tir.grid(M, N):
        Exp[i, j] = tir.exp(A[i, j] - Max[i])
    for i in range(M):
        Sum[i] = tir.sum(Exp[i, k] for k in range(N))
    for i, j in tir.grid(M, N):
        B[i, j] = Exp[i, j] / Sum[i]
"""
LAYER_NORM = """
def layer_norm(A: f32[M, N], Gain: f32[N], Bias: f32[N], B: f32[M, N]):
    for i in range(M):
        mean = tir.sum(A[i, k] for k in range(N)) / N
        scale = tir.rsqrt(tir.sum((A[i, k] - mean) ** 2 for k in range(N)) / N + 1e-5)
        for j in range(N):
            B[i, j] = (A[i, j] - mean) * scale * Gain[j] + Bias[j]
"""
BLUR = """
def blur(A: f32[M + 2, N + 2], B: f32[M, N]):
    for y, x in tir.grid(M, N):
        B[y, x] = tir.sum(A[y + r, x + s] for r in range(3) for s in range(3)) / 9
"""
BLUR_IN_TWO = """
def blur_in_two_stages(A: f32[M + 2, N + 2], B: f32[M, N]):
    T = tir.alloc(f32[M + 2, N])
    for y, x in tir.grid(M + 2, N):
        T[y, x] = A[y, x] + A[y, x + 1] + A[y, x + 2]
    for y, x in tir.grid(M, N):
        B[y, x] = (T[y, x] + T[y + 1, x] + T[y + 2, x]) / 9
"""
TRANSPOSE = """
def transpose(A: f32[M, N], B: f32[N, M]):
    for i, j in tir.grid(M, N):
        B[j, i] = A[i, j]
"""


def prepared(text: str, m: int, n: int) -> tuple[timing.Run, timing.Run, list[np.ndarray]]:
    """A call that allocates its result, a call that is given one, and the arguments."""
    program = tir.parse(text).specialize(M=m, N=n)
    sch, rng = auto_schedule(program), np.random.default_rng(0)
    validate(sch.program, program)
    arrays = [rng.standard_normal(buffer.shape, np.float32) for buffer in program.params]
    kernel = build(sch.program)
    return partial(kernel, *arrays[:-1]), partial(kernel, *arrays), arrays


def main() -> None:
    torch.set_num_threads(timing.THREADS)
    ours, _, (a, _) = prepared(SOFTMAX, 2047, 1023)
    print(
        f"softmax: {timing.speedup(ours, partial(torch.softmax, torch.from_numpy(a), -1)):.2f} x"
        " torch"
    )
    ours, _, arrays = prepared(LAYER_NORM, 2047, 1023)
    a, gain, bias = map(torch.from_numpy, arrays[:3])
    theirs = partial(torch.nn.functional.layer_norm, a, (1023,), gain, bias)
    print(f"layer norm: {timing.speedup(ours, theirs):.2f} x torch")
    _, ours, (a, b) = prepared(TRANSPOSE, 2047, 1023)
    peers = partial(np.copyto, b, a.T), partial(torch.from_numpy(b).copy_, torch.from_numpy(a).T)
    print(f"transpose: {timing.speedup(ours, *peers):.2f} x the faster of NumPy and torch")
    for name, text in (("blur", BLUR), ("blur in two stages", BLUR_IN_TWO)):
        _, ours, (_, b) = prepared(text, 1080, 1920)
        image = b.copy()
        peers = (
            partial(np.copyto, b, image),
            partial(torch.from_numpy(b).copy_, torch.from_numpy(image)),
        )
        print(f"{name}: {1 / timing.speedup(ours, *peers):.2f} x the time of a copy")


if __name__ == "__main__":
    main()
