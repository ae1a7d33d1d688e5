"""Hunts for programs that `auto_schedule` makes slower: the fuzzer's, at large sizes.

It prints each program whose kernel has under 0.8 of the unscheduled one's speed.
"""

# ruff: noqa: E402 (the threads are set before anything loads, and the fuzzer's folder is no package)

import argparse
import os
import random
import statistics
import sys
import time
from pathlib import Path

_parser = argparse.ArgumentParser(description=__doc__)
_parser.add_argument("seeds", type=int, help="how many programs to draw")
_parser.add_argument("--seed", type=int, default=0, help="the first")
_parser.add_argument("--threads", type=int, default=1)
OPTIONS = _parser.parse_args()
os.environ["OMP_NUM_THREADS"] = str(OPTIONS.threads)

import numpy as np

import tir
from tir.codegen import Kernel, build
from tir.ir.traversal import size_names
from tir.schedule import auto_schedule
from tir.schedule.estimates import likely_work

sys.path.append(str(Path(__file__).parent.parent / "tests" / "fuzz"))
from random_programs import random_program
from random_strides import random_strides
from random_tails import random_tail

CLIFF = 0.8
LEAST_SECONDS = 1e-4  # in less, the C compiler has found that most of the work is dead
WORK = range(2**18, 2**23)  # executions of blocks
SIZES = [3, 17, 61, 250, 1021, 4096, 30011, 250007]


def large(program: tir.Program, rng: random.Random) -> tir.Program | None:
    """The program at random sizes that give it enough work, if some are found."""
    for _ in range(20):
        sizes = {name: rng.choice(SIZES) for name in size_names(program.params)}
        sized = program.specialize(**sizes)
        elements = [np.prod(buffer.shape, dtype=float) for buffer in sized.buffers.values()]
        if sum(map(likely_work, sized.body)) in WORK and sum(elements) < WORK.stop:
            return sized
    return None


def seconds(kernel: Kernel, arrays: list[np.ndarray]) -> float:
    copies = [array.copy() for array in arrays]
    start = time.perf_counter()
    kernel(*copies)
    return time.perf_counter() - start


def gain(seed: int) -> float | None:
    """The unscheduled kernel's time over the scheduled one's."""
    rng = random.Random(seed)
    text = rng.choice([random_program, random_tail, random_strides])(rng)
    try:
        program = large(tir.parse(text), rng)
        if program is None or not (sch := auto_schedule(program)).trace:
            return None
        data = np.random.default_rng(seed)
        shapes = [(getattr(one, "shape", ()), one.dtype) for one in program.params]
        arrays = [np.array(data.integers(0, 3, shape), dtype) for shape, dtype in shapes]
        kernels = build(program), build(sch.program)
        turns = [[seconds(kernel, arrays) for kernel in kernels] for _ in range(5)]
    except (tir.ProgramError, tir.CallError):  # it is invalid, or its data indexes too far
        return None
    plain, ours = np.min(turns, axis=0)
    if plain < LEAST_SECONDS:
        return None
    if plain / ours < CLIFF:
        print(
            f"=== seed {seed}: {plain / ours:.2f} x, {ours * 1e3:.2f} ms\n{sch.program}", flush=True
        )
    return plain / ours


def main() -> None:
    seeds = range(OPTIONS.seed, OPTIONS.seed + OPTIONS.seeds)
    gains = [one for one in map(gain, seeds) if one]
    print(
        f"{len(gains)} programs: {statistics.geometric_mean(gains):.2f} x no schedule in the"
        f" geometric mean, worst {min(gains):.2f} x; {sum(one < CLIFF for one in gains)} cliffs"
    )


if __name__ == "__main__":
    main()
