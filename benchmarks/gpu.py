"""Checks and times `auto_schedule`'s CUDA kernels on a card, beside PyTorch.

A call's time includes its padding copies.
"""

import argparse
import math
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tir
from tir.codegen import build
from tir.codegen.cuda.driver import card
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
    Q: f16[B, H, S, D],
    K: f16[B, H, S, D],
    V: f16[B, H, S, D],
    Keep: boolean[B, S],
    Out: f16[B, H, S, D]
):
    Dot = tir.alloc(f32[B, H, S, S])
    Score = tir.alloc(f32[B, H, S, S])
    Top = tir.alloc(f32[B, H, S])
    Total = tir.alloc(f32[B, H, S])
    Weight = tir.alloc(f16[B, H, S, S])
    for b, h, i in tir.grid(B, H, S):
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
HEADS = (4, 16, 4096, 128)
BACK_ENDS = {
    "FlashAttention-2": "FLASH_ATTENTION",
    "cuDNN": "CUDNN_ATTENTION",
    "memory-efficient": "EFFICIENT_ATTENTION",
}
ODD = [(4095, 4095, 4095), (4097, 4097, 4097), (4096, 50257, 768), (2047, 11007, 4095)]
# A name, a program, its sizes, and the least ratio to each peer's speed that an H100 should give.
CASES = [
    *(("f16", MATMUL.format("f16"), (n, n, n), {"cuBLAS": 0.95}) for n in (2048, 4096, 8192)),
    *(
        ("f16", MATMUL.format("f16"), shape, {"cuBLAS": 2.7, "pad-then-cuBLAS": 1.1})
        for shape in ODD
    ),
    ("f32", MATMUL.format("f32"), (4096, 4096, 4096), {"cuBLAS": 0.8}),
    ("softmax", SOFTMAX, (16384, 4096), {"copy": 0.8}),
    ("transpose", TRANSPOSE, (8192, 8192), {"copy": 0.8}),
    ("attention", ATTENTION.format("True"), HEADS, {"FlashAttention-2": 1.3}),
    ("causal attention", ATTENTION.format("j <= i"), HEADS, {"FlashAttention-2": 1.3}),
    # These are the fused back ends that take a mask.
    (
        "key-masked attention",
        ATTENTION.format("Keep[b, j]"),
        HEADS,
        {"cuDNN": 1.3, "memory-efficient": 1.3},
    ),
]
CALLS, ROUNDS = 10, 9  # in one graph, and replays of it

Run = Callable[[], object]


def kernels(target: str) -> Iterator[tuple[str, tuple[int, ...], Any, dict[str, float]]]:
    for name, text, shape, goals in CASES:
        program = tir.parse(text).specialize(
            **dict(zip("BHSD" if len(shape) == 4 else "MNK", shape, strict=False))
        )
        yield name, shape, build(auto_schedule(program, target).program, target), goals


def label(name: str, shape: tuple[int, ...]) -> str:
    return f"{name} {' x '.join(map(str, shape))}"


def report_resources(target: str) -> None:
    print(f"{target}: case | kernel | registers | spilled bytes | shared bytes")
    for name, shape, kernel, _ in kernels(target):
        shared = dict(
            re.findall(r"tir_launch\((\d+), tir_grid, tir_block, (\d+)", kernel.module.host)
        )
        for at, one in enumerate(kernel.module.kernels):
            print(
                label(name, shape),
                one,
                kernel.cubin.registers[one],
                kernel.cubin.spill_bytes[one],
                shared[str(at)],
                sep=" | ",
            )


def checked_matmul(torch: Any, kernel: Any, name: str, m: int, n: int, k: int) -> dict[str, Run]:
    dtype = torch.float16 if name == "f16" else torch.float32
    a, b = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((m, k), (k, n)))
    c = torch.full((m, n), torch.nan, dtype=dtype, device="cuda")
    kernel(a, b, c)
    torch.testing.assert_close(
        c.double(), a.double() @ b.double(), rtol=torch.finfo(dtype).eps, atol=1e-4 * k**0.5
    )

    def padded() -> object:
        """Only what is misaligned is copied, and the result is contiguous, as ours is."""
        pad = torch.nn.functional.pad
        left = pad(a, (0, -k % 64)) if k % 8 else a
        right = pad(b, (0, -n % 64 * bool(n % 8), 0, left.shape[1] - k)) if n % 8 or k % 8 else b
        return c.copy_((left @ right)[:, :n])

    return {
        "ours": partial(kernel, a, b, c),
        "cuBLAS": partial(torch.matmul, a, b, out=c),
        "pad-then-cuBLAS": padded,
    }


def checked_rows(torch: Any, kernel: Any, name: str, m: int, n: int) -> dict[str, Run]:
    a = torch.randn((m, n), device="cuda")
    want = a.softmax(1) if name == "softmax" else a.T.contiguous()
    kernel(a, b := torch.full_like(want, torch.nan))
    torch.testing.assert_close(b, want, rtol=1e-5 * (name == "softmax"), atol=0)
    return {"ours": partial(kernel, a, b), "copy": partial(b.view(m, n).copy_, a)}


def checked_attention(torch: Any, kernel: Any, name: str, *shape: int) -> dict[str, Run]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, v = torch.randn((3, *shape), dtype=torch.float16, device="cuda")
    keep, out = torch.rand(shape[::2], device="cuda") < 0.7, torch.full_like(q, torch.nan)
    options = {
        "attn_mask": keep[:, None, None] if "masked" in name else None,
        "is_causal": "causal" in name,
    }

    def peer(back_end: str, *operands: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, back_end)):
            return torch.nn.functional.scaled_dot_product_attention(*operands, **options)

    kernel(q, k, v, keep, out)
    for head in range(shape[1]):  # the reference holds all its scores
        want = peer("MATH", *(one[:, head, None].float() for one in (q, k, v)))
        torch.testing.assert_close(out[:, head, None].float(), want, rtol=2e-3, atol=2e-3)
    return {"ours": partial(kernel, q, k, v, keep, out)} | {
        one: partial(peer, BACK_ENDS[one], q, k, v) for one in BACK_ENDS
    }


def rate(name: str, shape: tuple[int, ...], time: float) -> str:
    if len(shape) == 2:
        return f"{8e-9 * math.prod(shape) / time:.0f} GB/s"
    products = math.prod(shape) * (
        1 if len(shape) == 3 else shape[2] * (1 if "causal" in name else 2)
    )
    return f"{2e-12 * products / time:.0f} TFLOP/s"


def seconds(torch: Any, runs: list[Run]) -> list[float]:
    """The median for a call of each.

    Graphs keep the host out of it, and taking turns gives all the same clocks.
    """
    graphs = [torch.cuda.CUDAGraph() for _ in runs]
    for graph, run in zip(graphs, runs, strict=True):
        run()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            for _ in range(CALLS):
                run()

    def replayed(graph: Any) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / CALLS

    rounds = [[replayed(graph) for graph in graphs] for _ in range(1 + ROUNDS)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def measure() -> None:
    if not (found := card()):
        sys.exit(
            "There is no GPU, so nothing was checked or timed. --compile builds the kernels without"
            " one."
        )
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    print(
        f"{found.name}, PyTorch {torch.__version__}: case | microseconds | rate | speed over each"
        " peer's"
    )
    for name, shape, kernel, goals in kernels("cuda"):
        runs = {2: checked_rows, 3: checked_matmul, 4: checked_attention}[len(shape)](
            torch, kernel, name, *shape
        )
        own, *peers = seconds(torch, [runs[one] for one in ("ours", *goals)])
        ratios = (
            f"{time / own:.2f} x {peer} ({'meets' if time / own >= goal else 'MISSES'} {goal})"
            for (peer, goal), time in zip(goals.items(), peers, strict=True)
        )
        print(
            label(name, shape),
            f"{own * 1e6:.0f}",
            rate(name, shape, own),
            ", ".join(ratios),
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile",
        nargs="?",
        const="cuda:sm_90a",
        metavar="TARGET",
        help="only build; needs no card",
    )
    target = parser.parse_args().compile
    report_resources(target) if target else measure()
