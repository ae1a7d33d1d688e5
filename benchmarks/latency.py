"""How long users wait: to import, to schedule a matmul, to build it with an empty cache, and to
call a kernel.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit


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
    sch = auto_schedule(program.specialize(M=extent, N=extent, K=extent) if extent else program)
    scheduled = time.perf_counter()
    build(sch.program)
    built = time.perf_counter()
    kernel, (a, b, c) = build(program), np.ones((3, 1, 1), np.float32)
    call = min(timeit.repeat(lambda: kernel(a, b, c), number=10**4)) / 10**4
    return {
        "import (s)": imported - start,
        "schedule (s)": scheduled - parsed,
        "cold build (s)": built - scheduled,
        "call (us)": call * 1e6,
    }


def in_new_process(extent: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(
            [sys.executable, __file__, str(extent)], env={**os.environ, "TIR_CACHE_DIR": cache}
        )
    return dict(json.loads(output))


def main() -> None:
    for extent in (127, 2047, 4096, 0):
        runs = [in_new_process(extent) for _ in range(5)]
        figures = ", ".join(
            f"{name} {statistics.median(run[name] for run in runs):.2f}" for name in runs[0]
        )
        print(f"{extent or 'symbolic'}: {figures}")


if __name__ == "__main__":
    print(json.dumps(once(int(sys.argv[1])))) if sys.argv[1:] else main()
