"""Programs that are no contraction, by `auto_schedule`, beside PyTorch or beside a plain copy."""

from functools import partial

import timing

import numpy as np
import torch

import tir
from tir.codegen import Kernel, build, validate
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


def prepared(text: str, m: int, n: int) -> tuple[Kernel, list[np.ndarray]]:
    """The validated kernel, and its arguments. The last of them is the output."""
    program = tir.parse(text).specialize(M=m, N=n)
    sch = auto_schedule(program)
    validate(sch.program, program)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(buffer.shape, np.float32) for buffer in program.params]
    return build(sch.program), arrays


def softmax() -> float:
    """Both allocate their result."""
    kernel, (a, _) = prepared(SOFTMAX, 2047, 1023)
    return timing.speedup(partial(kernel, a), partial(torch.softmax, torch.from_numpy(a), -1))


def layer_norm() -> float:
    """Both allocate their result."""
    kernel, (*inputs, _) = prepared(LAYER_NORM, 2047, 1023)
    a, gain, bias = map(torch.from_numpy, inputs)
    peer = partial(torch.nn.functional.layer_norm, a, (1023,), gain, bias)
    return timing.speedup(partial(kernel, *inputs), peer)


def copies(target: np.ndarray, source: np.ndarray) -> list[timing.Run]:
    """NumPy's copy and PyTorch's."""
    in_torch = partial(torch.from_numpy(target).copy_, torch.from_numpy(source))
    return [partial(np.copyto, target, source), in_torch]


def transpose() -> float:
    kernel, (a, b) = prepared(TRANSPOSE, 2047, 1023)
    return timing.speedup(partial(kernel, a, b), *copies(b, a.T))


def blur(text: str) -> float:
    kernel, (a, b) = prepared(text, 1080, 1920)
    return timing.speedup(partial(kernel, a, b), *copies(b, b.copy()))


def main() -> None:
    torch.set_num_threads(timing.THREADS)
    print(f"softmax: {softmax():.2f} x torch")
    print(f"layer norm: {layer_norm():.2f} x torch")
    print(f"transpose: {transpose():.2f} x the faster of NumPy and torch")
    print(f"blur: {1 / blur(BLUR):.2f} x the time of a copy")
    print(f"blur in two stages: {1 / blur(BLUR_IN_TWO):.2f} x the time of a copy")


if __name__ == "__main__":
    main()
