"""Textbook loop nests by `auto_schedule`, beside C compilers, libraries and no schedule at all.

Each ratio is the other's time over ours, so more is better. "Symbolic" is the speed of one kernel
for all sizes, over that of the specialized one. nests.toml describes the format of the nests.
BLAS and LAPACK are called through SciPy, which is installed with JAX: `pip install ".[jax]"`.
"""

# ruff: noqa: E402 (BLAS reads its number of threads as NumPy loads, so the options come first)

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_parser = argparse.ArgumentParser(description=__doc__)
_parser.add_argument("files", nargs="*", type=Path, help="read these in place of nests.toml")
_parser.add_argument("-k", default="", metavar="TEXT", help="run nests with it in name or kind")
_parser.add_argument("--threads", type=int, default=1, metavar="N")
_parser.add_argument("--symbolic", action="store_true", help="time symbolic sizes too")
_parser.add_argument("--ours-only", action="store_true", help="do not time the C compilers")
OPTIONS = _parser.parse_args()
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(OPTIONS.threads)
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they can halve the speed of that peer
    os.environ.pop(_name, None)

import numpy as np
from plain_loops import PlainLoops
from scipy.linalg import blas, lapack

import tir
from tir.codegen import build
from tir.schedule import auto_schedule

# A schedule may reorder sums, so the compilers may too. They may not assume that there is no NaN.
FLAGS = """-O3 -march=native -fassociative-math -fno-signed-zeros -fno-trapping-math
-fno-math-errno -ffp-contract=fast""".split()
# As a share of an array's largest value, since a reordered sum errs in proportion to its terms.
TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
COMPARISONS = ["compilers", "library", "unscheduled", "symbolic"]
ROUNDS = 3

Nest = dict[str, Any]
Arrays = dict[str, np.ndarray]
Run = Callable[..., object]
Commands = dict[str, list[str]]


class WrongResult(Exception):
    """A kernel disagrees with the plain loops."""


@dataclass
class Result:
    name: str
    kind: str
    build_seconds: float
    ratios: dict[str, float]


def installed_compilers() -> Commands:
    """Only the newest Clang runs, as several versions are often installed side by side."""
    commands = {"gcc": ["gcc", *FLAGS]} if shutil.which("gcc") else {}
    for clang in [*(f"clang-{version}" for version in range(30, 10, -1)), "clang"]:
        if shutil.which(clang):
            commands["clang"] = [clang, *FLAGS]
            polly = [clang, *FLAGS, "-mllvm", "-polly"]
            if OPTIONS.threads > 1:
                polly += ["-mllvm", "-polly-parallel", "-l:libgomp.so.1"]
            if can_link(polly):
                commands["polly"] = polly
            break
    return commands


def can_link(command: list[str]) -> bool:
    probe = [*command, "-shared", "-o", os.devnull, "-x", "c", "-"]
    return subprocess.run(probe, input=b"void f(void) {}", capture_output=True).returncode == 0


def make_arguments(nest: Nest, loops: PlainLoops) -> Arrays:
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.random(shape, dtype) if dtype.kind == "f" else rng.integers(0, 100, shape, dtype)
        for name, (dtype, shape) in loops.parameters().items()
    }
    exec(nest.get("inputs", ""), {**nest["sizes"], **arrays, "np": np, "rng": rng})
    return arrays


def library_call(nest: Nest, arrays: Arrays) -> Run:
    modules = {"np": np, "blas": blas, "lapack": lapack}
    return eval(f"lambda {', '.join(arrays)}: {nest['library']}", modules)


def outcome(run: Run, arrays: Arrays) -> Arrays:
    """What the arguments hold after a call on copies of them."""
    copies = {name: array.copy() for name, array in arrays.items()}
    run(*copies.values())
    return copies


def check(label: str, actual: Arrays, expected: Arrays) -> None:
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            limit = TOLERANCES[wanted.dtype.name] * np.abs(wanted).max(initial=0)
            agrees = np.isfinite(limit) and (np.abs(actual[name] - wanted) <= limit).all()
        else:
            agrees = np.array_equal(actual[name], wanted)
        if not agrees:
            raise WrongResult(f"{name} from the {label} kernel differs from the plain loops")


def best_seconds(runs: dict[str, Run], arrays: Arrays) -> dict[str, float]:
    """The least time of each run. Taking turns gives all of them the same noise.

    `timing.seconds` does not serve here: a factorization of its own result soon reaches NaN, so
    the inputs are restored before each call, off the clock.
    """
    working = {name: array.copy() for name, array in arrays.items()}
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(ROUNDS):
        for label, run in runs.items():
            if OPTIONS.threads > 1:
                time.sleep(0.2)  # until the idle threads of the run before stop spinning
            deadline = time.perf_counter() + 0.1
            while time.perf_counter() < deadline:
                for name, array in arrays.items():
                    np.copyto(working[name], array)
                start = time.perf_counter()
                run(*working.values())
                best[label] = min(best[label], time.perf_counter() - start)
    return best


def measure(nest: Nest, compilers: Commands) -> Result:
    loops = PlainLoops(nest["program"], nest["sizes"])
    arrays = make_arguments(nest, loops)
    general = tir.parse(nest["program"])
    specialized = general.specialize(**nest["sizes"])

    start = time.perf_counter()
    runs: dict[str, Run] = {"scheduled": build(auto_schedule(specialized).program)}
    build_seconds = time.perf_counter() - start
    runs["unscheduled"] = build(specialized)
    if OPTIONS.symbolic:
        runs["symbolic"] = build(auto_schedule(general).program)

    expected = outcome(loops.compile(["cc", "-O2"]), arrays)
    for label, kernel in runs.items():
        check(label, outcome(kernel, arrays), expected)

    for label, command in compilers.items():
        runs[label] = loops.compile(command)
    if "library" in nest:
        runs["library"] = library_call(nest, arrays)
    seconds = best_seconds(runs, arrays)

    result = Result(nest["name"], nest["kind"], build_seconds, ratios_of(seconds, compilers))
    print_result(result, seconds, compilers)
    return result


def ratios_of(seconds: dict[str, float], compilers: Commands) -> dict[str, float]:
    ours = seconds["scheduled"]
    ratios = {"unscheduled": seconds["unscheduled"] / ours}
    if compilers:
        ratios["compilers"] = min(seconds[label] for label in compilers) / ours
    if "library" in seconds:
        ratios["library"] = seconds["library"] / ours
    if "symbolic" in seconds:
        ratios["symbolic"] = ours / seconds["symbolic"]
    return ratios


def print_result(result: Result, seconds: dict[str, float], compilers: Commands) -> None:
    labels = {"compilers": min(compilers, key=seconds.get)} if compilers else {}
    ratios = ", ".join(
        f"{result.ratios[label]:.2f} x {labels.get(label, label)}"
        for label in COMPARISONS
        if label in result.ratios
    )
    times = f"{seconds['scheduled'] * 1e3:.1f} ms, built in {result.build_seconds:.1f} s"
    print(f"{result.name}: {times}; {ratios}", flush=True)


def print_summary(title: str, results: list[Result]) -> None:
    print(f"\n{title} ({len(results)})")
    for label in COMPARISONS:
        ratios = [(each.ratios[label], each.name) for each in results if label in each.ratios]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            worst, name = min(ratios)
            print(f"  {label:<12}{mean:6.2f} x in the geometric mean, worst {worst:.2f} x ({name})")
    slowest = max(results, key=lambda each: each.build_seconds)
    print(f"  built in at most {slowest.build_seconds:.1f} s ({slowest.name})")


def chosen_nests() -> list[Nest]:
    nests = [
        {"kind": "other", **nest}
        for path in OPTIONS.files or [Path(__file__).with_suffix(".toml")]
        for nest in tomllib.loads(path.read_text(encoding="utf-8"))["nest"]
    ]
    return [nest for nest in nests if OPTIONS.k in nest["name"] or OPTIONS.k in nest["kind"]]


def main() -> None:
    nests = chosen_nests()
    if not nests:
        sys.exit(f"no nest has {OPTIONS.k!r} in its name or kind")
    compilers = {} if OPTIONS.ours_only else installed_compilers()
    print(f"threads: {OPTIONS.threads}; compilers: {', '.join(compilers) or 'none'}")

    results, failed = [], []
    for nest in nests:
        try:
            results.append(measure(nest, compilers))
        except (tir.Error, WrongResult) as error:  # one failure should not cost a long run
            print(f"{nest['name']}: FAILED: {error}", flush=True)
            failed.append(nest["name"])

    kinds = dict.fromkeys(result.kind for result in results)
    for kind in kinds:
        print_summary(kind, [result for result in results if result.kind == kind])
    if len(kinds) > 1:
        print_summary("all", results)
    if failed:
        sys.exit(f"failed, and left out of the means: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
