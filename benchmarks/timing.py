"""Times a kernel beside its peers.

Import it before NumPy: it sets the number of threads from `--threads`.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

_parser = argparse.ArgumentParser()
_parser.add_argument("--threads", type=int, default=1)
THREADS: int = _parser.parse_args().threads
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(THREADS)
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can halve the speed of that peer
    os.environ.pop(_name, None)

Run = Callable[[], object]


def seconds(run: Run) -> float:
    if THREADS > 1:
        time.sleep(0.2)  # until the idle threads of the library timed before stop spinning
    run()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.04:
        run()
        calls += 1
    return elapsed / calls


def in_turns(*runs: Run, rounds: int = 9) -> list[list[float]]:
    """Seconds for each run, round by round. Taking turns gives all of them the same noise."""
    return [[seconds(run) for run in runs] for _ in range(rounds)]


def speedup(ours: Run, *peers: Run) -> float:
    """The median over the rounds of the fastest peer's time over ours."""
    return statistics.median(min(others) / own for own, *others in in_turns(ours, *peers))
