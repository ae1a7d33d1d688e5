"""Profiles the GPU's benchmarks, at sizes that the emulator can finish, and prints a table.

By default it needs no card, and gives the counters of docs/cuda.md. With --card it runs the same
kernels there too, and sets their times beside the profile's lower bounds.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from gpu_cases import CASES, Case, random_arguments

from tir.codegen import build, profile
from tir.codegen.cuda.driver import why_no_card

TOLERANCE = 2e-3  # of the largest result; the last bit of an f16 is at most half of that


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def head(*names: str) -> Iterator[str]:
    yield row(*names)
    yield "|---" * len(names) + "|"


def distinct(cases: Sequence[Case]) -> list[Case]:
    """The cases at their emulated sizes, each once."""
    return list({str(case.smaller()): case.smaller() for case in cases}.values())


def counters(cases: Sequence[Case], target: str) -> Iterator[str]:
    """A row for each launch."""
    yield from head(
        *("Case, as emulated", "Blocks × threads", "Load, store efficiency", "Shared passes"),
        *("Atomics", "Occupancy", "Registers", "Spilled bytes", "Bound in µs", "Set by"),
    )
    for case in distinct(cases):
        program = case.scheduled(target)
        for at, launch in enumerate(profile(program, target, *random_arguments(program))):
            yield row(
                "" if at else case,
                f"{launch.blocks} × {launch.threads}",
                f"{launch.load_efficiency:.2f}, {launch.store_efficiency:.2f}",
                f"{launch.shared_passes:.2f}",
                launch.global_atomics + launch.shared_atomics,
                f"{launch.occupancy:.0%}",
                launch.registers,
                launch.spill_bytes,
                f"{launch.least_seconds * 1e6:.1f}",
                launch.limit,
            )


def beside_bounds(cases: Sequence[Case], seconds: float = 0.5) -> bool:
    """Prints a row for each case, and says whether the card always agreed with the emulator."""
    names = "Case", "Measured µs", "Bound in µs", "Set by", "Measured over bound", "Result"
    print(*head(*names), sep="\n", flush=True)
    all_agree = True
    for case in distinct(cases):
        program = case.scheduled("cuda")
        *inputs, emulated = random_arguments(program)
        launches = profile(program, "cuda", *inputs, emulated)
        kernel = build(program, "cuda")
        want = emulated.astype(float)
        error = np.abs(kernel(*inputs) - want).max() / np.abs(want).max()
        agrees = bool(error <= TOLERANCE)
        all_agree &= agrees
        measured, bound = kernel.benchmark(*inputs, seconds=seconds).seconds, launches.least_seconds
        limit = max(launches, key=lambda launch: launch.least_seconds).limit
        result = "as emulated" if agrees else f"DIFFERS by {error:.2g} of the largest"
        times = f"{measured * 1e6:.1f}", f"{bound * 1e6:.1f}"
        print(row(case, *times, limit, f"{measured / bound:.2f}", result), flush=True)
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", action="store_true", help="time the kernels on this machine's")
    parser.add_argument("--target", default="cuda:sm_90a", help="for the counters")
    options = parser.parse_args()
    if not options.card:
        for line in counters(CASES, options.target):
            print(line, flush=True)
    elif reason := why_no_card():
        sys.exit(f"There is no GPU ({reason}), so nothing was timed.")
    elif not beside_bounds(CASES):
        sys.exit("The card and the emulator gave different results.")


if __name__ == "__main__":
    main()
