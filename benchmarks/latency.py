"""How long users wait to import, to schedule a matmul, to build it cold, and to call a kernel."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable

SYMBOLIC = 0  # in place of an extent
CALLS = 10_000


def once(extent: int) -> dict[str, float]:
    start = time.perf_counter()
    import tir

    imported = time.perf_counter()
    import numpy as np

    from tir.codegen import build
    from tir.schedule import auto_schedule

    program = tir.parse("""
        def matmul(A: f32[M, K], B: f32[K, N], C: f32[M, N]):
            for i, j in tir.grid(M, N):
                C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(K))
    """)
    parsed = time.perf_counter()
    sizes = {} if extent == SYMBOLIC else dict.fromkeys("MNK", extent)
    sch = auto_schedule(program.specialize(**sizes))
    scheduled = time.perf_counter()
    build(sch.program)
    built = time.perf_counter()
    kernel = build(program)
    import torch

    def microseconds(function: Callable[..., object], *args: object) -> float:
        return min(timeit.repeat(lambda: function(*args), number=CALLS)) / CALLS * 1e6

    a, b = np.ones((2, 4, 4), np.float32)
    return {
        "import (s)": imported - start,
        "schedule (s)": scheduled - parsed,
        "cold build (s)": built - scheduled,
        "call (us)": microseconds(kernel, a, b),
        "np.matmul (us)": microseconds(np.matmul, a, b),
        "call with tensors (us)": microseconds(kernel, torch.ones(4, 4), torch.ones(4, 4)),
    }


def in_new_process(extent: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TIR_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, __file__, str(extent)], env=environment)
    return dict(json.loads(output))


def main() -> None:
    for extent in (127, 2047, 4096, SYMBOLIC):
        runs = [in_new_process(extent) for _ in range(5)]
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        figures = ", ".join(f"{name} {median:.2f}" for name, median in medians.items())
        print(f"{'symbolic' if extent == SYMBOLIC else extent}: {figures}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(once(int(sys.argv[1]))))
    else:
        main()
