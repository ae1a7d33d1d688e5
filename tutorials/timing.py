"""The tutorials' stopwatch.

Import it before NumPy: it gives every library one thread, so that the comparisons are fair.
"""

import os
import statistics
import time
from collections.abc import Callable, Collection, Mapping

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = os.environ[
    "MKL_NUM_THREADS"
] = "1"

import matplotlib.pyplot as plt

Run = Callable[[], object]


def _seconds(run: Run) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.03:
        run()
        calls += 1
    return elapsed / calls


def measure(runs: Mapping[str, Run], rounds: int = 7) -> dict[str, float]:
    """The median seconds of a call of each. They take turns, so that all get the same noise."""
    for run in runs.values():
        run()
    found = [[_seconds(run) for run in runs.values()] for _ in range(rounds)]
    return dict(zip(runs, map(statistics.median, zip(*found, strict=True)), strict=True))


def chart(
    runs: Mapping[str, Run], flops: float | None = None, peers: Collection[str] = ("NumPy",)
) -> None:
    """A bar for each: its speed if the work is given, and else its time.

    Those whose names start as a peer's are grey.
    """
    seconds = measure(runs)
    values = [flops / one / 1e9 if flops else one * 1e3 for one in seconds.values()]
    _, axes = plt.subplots(figsize=(5.5, 0.3 + 0.36 * len(runs)), facecolor="white")
    bars = axes.barh(
        list(runs),
        values,
        0.65,
        color=["#a9b0b8" if name.startswith(tuple(peers)) else "#3d85c6" for name in runs],
    )
    axes.bar_label(bars, fmt="{:.3g}", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(
        "GFLOP/s on one thread; more is faster"
        if flops
        else "Milliseconds on one thread; less is faster"
    )
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    plt.show()
