"""Checks and times `auto_schedule`'s CUDA kernels on a card, beside PyTorch.

A call's time includes its padding copies.
"""

import argparse
import math
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_bounds import head, row
from gpu_cases import CASES, Case

from tir.codegen.cuda.driver import card

BACK_ENDS = {
    "FlashAttention-2": "FLASH_ATTENTION",
    "cuDNN": "CUDNN_ATTENTION",
    "memory-efficient": "EFFICIENT_ATTENTION",
}
CALLS, ROUNDS = 10, 9  # in one graph, and replays of it

Run = Callable[[], object]


def report_resources(target: str) -> None:
    """A row for each case, with a number for each of its kernels."""
    print(*head(f"Case, for {target}", "Registers", "Spilled bytes", "Shared bytes"), sep="\n")
    for case in CASES:
        kernel = case.built(target)
        launches = re.findall(r"tir_launch\((\d+), tir_grid, tir_block, (\d+)", kernel.module.host)
        shared_bytes = {kernel.module.kernels[int(number)]: size for number, size in launches}
        columns = kernel.cubin.registers, kernel.cubin.spill_bytes, shared_bytes
        cells = [", ".join(str(one[name]) for name in kernel.module.kernels) for one in columns]
        print(row(case, *cells), flush=True)


def checked_matmul(torch: Any, kernel: Any, name: str, m: int, n: int, k: int) -> dict[str, Run]:
    dtype = torch.float16 if name == "f16" else torch.float32
    a, b = (torch.randn(shape, dtype=dtype, device="cuda") for shape in ((m, k), (k, n)))
    c = torch.full((m, n), torch.nan, dtype=dtype, device="cuda")
    kernel(a, b, c)
    want = a.double() @ b.double()
    torch.testing.assert_close(c.double(), want, rtol=torch.finfo(dtype).eps, atol=1e-4 * k**0.5)

    def padded() -> object:
        """Only what is misaligned is copied, and the result is contiguous, as ours is."""
        pad = torch.nn.functional.pad
        more_depth = -k % 64 if k % 8 else 0
        more_columns = -n % 64 if n % 8 else 0
        left = pad(a, (0, more_depth)) if more_depth else a
        right = pad(b, (0, more_columns, 0, more_depth)) if more_depth or more_columns else b
        return c.copy_((left @ right)[:, :n])

    return {
        "ours": partial(kernel, a, b, c),
        "cuBLAS": partial(torch.matmul, a, b, out=c),
        "pad-then-cuBLAS": padded,
    }


def checked_rows(torch: Any, kernel: Any, name: str, m: int, n: int) -> dict[str, Run]:
    a = torch.randn((m, n), device="cuda")
    want = a.softmax(1) if name == "softmax" else a.T.contiguous()
    b = torch.full_like(want, torch.nan)
    kernel(a, b)
    torch.testing.assert_close(b, want, rtol=1e-5 if name == "softmax" else 0, atol=0)
    return {"ours": partial(kernel, a, b), "copy": partial(b.view(m, n).copy_, a)}


def checked_attention(torch: Any, kernel: Any, name: str, *shape: int) -> dict[str, Run]:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    batch, heads, queries, length, depth = shape
    q, k, v = (
        torch.randn((batch, heads, rows, depth), dtype=torch.float16, device="cuda")
        for rows in (queries, length, length)
    )
    keep = torch.rand((batch, length), device="cuda") < 0.7
    out = torch.full_like(q, torch.nan)
    options = {
        "attn_mask": keep[:, None, None] if "masked" in name else None,
        "is_causal": "causal" in name,
    }

    def peer(back_end: str, *operands: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, back_end)):
            return torch.nn.functional.scaled_dot_product_attention(*operands, **options)

    kernel(q, k, v, keep, out)
    for at in range(heads):  # the reference holds all its scores
        want = peer("MATH", *(one[:, at, None].float() for one in (q, k, v)))
        torch.testing.assert_close(out[:, at, None].float(), want, rtol=2e-3, atol=2e-3)
    peers = {label: partial(peer, back_end, q, k, v) for label, back_end in BACK_ENDS.items()}
    return {"ours": partial(kernel, q, k, v, keep, out), **peers}


CHECKS_BY_RANK = {2: checked_rows, 3: checked_matmul, 5: checked_attention}


def rate(case: Case, time: float) -> str:
    points = math.prod(case.shape)
    if len(case.shape) == 2:
        return f"{8e-9 * points / time:.0f} GB/s"  # an f32 is read, and one is written
    if case.name == "decoding":
        return f"{4e-9 * points / time:.0f} GB/s"  # an f16 of K, and one of V
    multiply_adds = 2 * points if len(case.shape) == 5 else points  # attention has two products
    if "causal" in case.name:
        multiply_adds //= 2
    return f"{2e-12 * multiply_adds / time:.0f} TFLOP/s"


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


def verdict(peer: str, ratio: float, goal: float) -> str:
    return f"{ratio:.2f} x {peer} ({'meets' if ratio >= goal else 'MISSES'} {goal})"


def measure() -> None:
    found = card()
    if not found:
        sys.exit(
            "There is no GPU, so nothing was checked or timed."
            " --compile builds the kernels without one."
        )
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    columns = "case | microseconds | rate | speed over each peer's"
    print(f"{found.name}, PyTorch {torch.__version__}: {columns}")
    for case in CASES:
        check = CHECKS_BY_RANK[len(case.shape)]
        runs = check(torch, case.built("cuda"), case.name, *case.shape)
        own, *peers = seconds(torch, [runs[label] for label in ("ours", *case.goals)])
        verdicts = [
            verdict(peer, time / own, goal)
            for (peer, goal), time in zip(case.goals.items(), peers, strict=True)
        ]
        print(case, f"{own * 1e6:.0f}", rate(case, own), ", ".join(verdicts), sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile",
        nargs="?",
        const="cuda:sm_90a",
        metavar="TARGET",
        help="only build; needs no card",
    )
    target = parser.parse_args().compile
    if target:
        report_resources(target)
    else:
        measure()


if __name__ == "__main__":
    main()
