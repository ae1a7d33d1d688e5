"""Tunes five kinds of program from a cold cache, then times each winner in turns with the default.

It takes `--threads` too.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial

PROGRAMS = {
    "matmul": """
def matmul(A: f32[512, 512], B: f32[512, 512], C: f32[512, 512]):
    for i, j in tir.grid(512, 512):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(512))
""",
    "few-rows": """
def few_rows(A: f32[12, 1024], B: f32[1024, 1000], C: f32[12, 1000]):
    for i, j in tir.grid(12, 1000):
        C[i, j] = tir.sum(A[i, k] * B[k, j] for k in range(1024))
""",
    "convolution": """
def convolution(X: f32[58, 58, 64], W: f32[3, 3, 64, 64], Y: f32[56, 56, 64]):
    for y, x, o in tir.grid(56, 56, 64):
        Y[y, x, o] = tir.sum(
            X[y + r, x + s, c] * W[r, s, c, o]
            for r in range(3) for s in range(3) for c in range(64)
        )
""",
    "softmax": """
def softmax(A: f32[1024, 1000], B: f32[1024, 1000]):
    E = tir.alloc(f32[1024, 1000])
    for i in range(1024):
        top = tir.max(A[i, k] for k in range(1000))
        for j in range(1000):
            E[i, j] = tir.exp(A[i, j] - top)
        total = tir.sum(E[i, k] for k in range(1000))
        for j in range(1000):
            B[i, j] = E[i, j] / total
""",
    "transpose": """
def transpose(A: f32[1024, 1024], B: f32[1024, 1024]):
    for i, j in tir.grid(1024, 1024):
        B[j, i] = A[i, j]
""",
}
COLUMNS = (
    "kind",
    "candidates",
    "failed",
    "a minute",
    "default ms",
    "tuned ms",
    "speed-up",
    "noise",
    "decisions that differ",
)


def gain(base: list[float], own: list[float]) -> str:
    """The median over the rounds, and the quartiles."""
    ratios = [theirs / mine for theirs, mine in zip(base, own, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def measure(kinds: list[str], seconds: float, rounds: int) -> None:
    # `timing` reads the command line as it is imported, and must come before NumPy.
    import timing

    import numpy as np

    import tir
    from tir.codegen import build
    from tir.schedule import auto_schedule, tune

    print(f"{timing.THREADS} threads, {seconds:g} s each. Noise is the default against itself.")
    print(*COLUMNS, sep=" | ")
    for kind in kinds:
        program = tir.parse(PROGRAMS[kind])
        start = time.perf_counter()
        tuned = tune(program, seconds=seconds, progress=sys.stderr.isatty())
        minutes = (time.perf_counter() - start) / 60  # the start and the finals count too

        default = auto_schedule(program)
        rng = np.random.default_rng(0)
        args = [rng.standard_normal(param.shape, np.float32) for param in program.params]
        runs = [partial(build(sch.program), *args) for sch in (default, tuned, default)]
        base, own, base_again = np.transpose(timing.in_turns(*runs, rounds=rounds)).tolist()

        changed = {
            name: value
            for name, value in tuned.trace.decisions.items()
            if value != default.trace.decisions.get(name)
        }
        row = [
            kind,
            len(tuned.trials),
            sum(trial.status != "ok" for trial in tuned.trials),
            f"{len(tuned.trials) / minutes:.0f}",
            f"{1e3 * statistics.median(base):.3f}",
            f"{1e3 * statistics.median(own):.3f}",
            gain(base, own),
            gain(base, base_again),
            changed or "none",
        ]
        print(*row, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--seconds", type=float, default=60, help="of tuning, for each kind")
    parser.add_argument("--rounds", type=int, default=21, help="of the comparison")
    options, others = parser.parse_known_args()
    sys.argv[1:] = others  # for timing.py
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TIR_CACHE_DIR"] = cache
        measure(options.kinds, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
