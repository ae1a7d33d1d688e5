"""The tutorials' stopwatch.

Import it before NumPy: it gives every library one thread, so that the comparisons are fair.
"""

import os
import statistics
import time
from collections.abc import Callable, Collection, Mapping

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import matplotlib.pyplot as plt

Run = Callable[[], object]
GREY, BLUE = "#a9b0b8", "#3d85c6"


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
    turns = [{name: _seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in runs}


def chart(
    runs: Mapping[str, Run], flops: float | None = None, peers: Collection[str] = ("NumPy",)
) -> None:
    """A bar for each: its speed if the work is given, and else its time.

    Those whose names start as a peer's are grey.
    """
    times = measure(runs).values()
    if flops:
        values = [flops / seconds / 1e9 for seconds in times]
        label = "GFLOP/s on one thread; more is faster"
    else:
        values = [seconds * 1e3 for seconds in times]
        label = "Milliseconds on one thread; less is faster"
    colours = [GREY if name.startswith(tuple(peers)) else BLUE for name in runs]
    _, axes = plt.subplots(figsize=(5.5, 0.3 + 0.36 * len(runs)), facecolor="white")
    bars = axes.barh(list(runs), values, 0.65, color=colours)
    axes.bar_label(bars, fmt="{:.3g}", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    plt.show()
