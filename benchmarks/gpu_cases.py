"""The programs that the GPU's benchmarks measure, and their sizes."""

from typing import NamedTuple

import numpy as np

import tir
from tir.codegen import Kernel, build
from tir.ir.program import Program
from tir.schedule import auto_schedule

MATMUL = """
def matmul(A: {0}[M, K], B: {0}[K, N], C: {0}[M, N]):
    for i, j in tir.grid(M, N):
        C[i, j] = tir.sum(f32(A[i, k]) * f32(B[k, j]) for k in range(K))
"""
SOFTMAX = """
def softmax(A: f32[M, N], B: f32[M, N]):
    for i in range(M):
        top = tir.max(A[i, k] for k in range(N))
        total = tir.sum(tir.exp(A[i, k] - top) for k in range(N))
        for j in range(N):
            B[i, j] = tir.exp(A[i, j] - top) / total
"""
TRANSPOSE = """
def transpose(A: f32[M, N], B: f32[N, M]):
    for i, j in tir.grid(M, N):
        B[j, i] = A[i, j]
"""
ATTENTION = """
def attention(
    Q: f16[B, H, T, D],
    K: f16[B, H, S, D],
    V: f16[B, H, S, D],
    Keep: boolean[B, S],
    Out: f16[B, H, T, D]
):
    Dot = tir.alloc(f32[B, H, T, S])
    Score = tir.alloc(f32[B, H, T, S])
    Top = tir.alloc(f32[B, H, T])
    Total = tir.alloc(f32[B, H, T])
    Weight = tir.alloc(f16[B, H, T, S])
    for b, h, i in tir.grid(B, H, T):
        for j in range(S):
            Dot[b, h, i, j] = tir.sum(f32(Q[b, h, i, d]) * f32(K[b, h, j, d]) for d in range(D))
            Score[b, h, i, j] = Dot[b, h, i, j] * D**-0.5 if {} else -tir.inf
        Top[b, h, i] = tir.max(Score[b, h, i, j] for j in range(S))
        Total[b, h, i] = tir.sum(tir.exp(Score[b, h, i, j] - Top[b, h, i]) for j in range(S))
        for j in range(S):
            Weight[b, h, i, j] = tir.exp(Score[b, h, i, j] - Top[b, h, i]) / Total[b, h, i]
        for d in range(D):
            Out[b, h, i, d] = tir.sum(
                f32(Weight[b, h, i, j]) * f32(V[b, h, j, d]) for j in range(S)
            )
"""
HALF_MATMUL = MATMUL.format("f16")
SIZE_NAMES = {2: "MN", 3: "MNK", 5: "BHTSD"}


class Case(NamedTuple):
    name: str
    text: str
    shape: tuple[int, ...]  # M and N; M, N and K; or the batch, heads, queries, keys and head
    goals: dict[str, float] = {}  # by peer, the least ratio to its speed that an H100 should give
    emulated: tuple[int, ...] = ()  # a shape that the emulator can finish, and that fills an H100

    def __str__(self) -> str:
        return f"{self.name} {' x '.join(map(str, self.shape))}"

    def smaller(self) -> "Case":
        return self._replace(shape=self.emulated)

    def scheduled(self, target: str) -> Program:
        sizes = dict(zip(SIZE_NAMES[len(self.shape)], self.shape, strict=True))
        return auto_schedule(tir.parse(self.text).specialize(**sizes), target).program

    def built(self, target: str) -> Kernel:
        return build(self.scheduled(target), target)


def random_arguments(program: Program) -> list[np.ndarray]:
    """For a program whose sizes are fixed. A mask keeps about 70%."""
    rng, arrays = np.random.default_rng(0), []
    for param in program.params:
        values = rng.standard_normal(param.shape, np.float32)
        arrays.append(values.astype(param.dtype.dtype) if param.dtype.is_float else values < 0.5)
    return arrays


EVEN, ODD = {"cuBLAS": 0.95}, {"cuBLAS": 2.7, "pad-then-cuBLAS": 1.1}
FLASH = {"FlashAttention-2": 1.3}
MASKED = {"cuDNN": 1.3, "memory-efficient": 1.3}  # the fused back ends that take a mask
HEADS, FEWER_HEADS = (4, 16, 4096, 4096, 128), (1, 32, 512, 512, 128)
CASES = [
    *(Case("f16", HALF_MATMUL, (n, n, n), EVEN, (2048, 2048, 512)) for n in (2048, 4096, 8192)),
    Case("f16", HALF_MATMUL, (4095, 4095, 4095), ODD, (2047, 2047, 511)),
    Case("f16", HALF_MATMUL, (4097, 4097, 4097), ODD, (2049, 1793, 513)),
    Case("f16", HALF_MATMUL, (4096, 50257, 768), ODD, (1024, 4049, 384)),
    Case("f16", HALF_MATMUL, (2047, 11007, 4095), ODD, (1023, 4095, 511)),
    Case("f32", MATMUL.format("f32"), (4096, 4096, 4096), {"cuBLAS": 0.85}, (2048, 2048, 64)),
    Case("softmax", SOFTMAX, (16384, 4096), {"copy": 0.85}, (2048, 4096)),
    Case("transpose", TRANSPOSE, (8192, 8192), {"copy": 0.85}, (4096, 2048)),
    Case("attention", ATTENTION.format("True"), HEADS, FLASH, FEWER_HEADS),
    Case("causal attention", ATTENTION.format("j <= i"), HEADS, FLASH, FEWER_HEADS),
    Case("key-masked attention", ATTENTION.format("Keep[b, j]"), HEADS, MASKED, FEWER_HEADS),
    Case(
        "decoding",
        ATTENTION.format("True"),
        (1, 32, 1, 32768, 128),
        {"FlashAttention-2": 1.0},
        (1, 8, 1, 4096, 128),
    ),
]
