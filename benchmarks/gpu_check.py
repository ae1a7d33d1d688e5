"""Runs the CUDA tests and benchmarks on this machine's card, and writes a report of them."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tir.codegen.cuda.driver import card, why_no_card

ROOT = Path(__file__).resolve().parents[1]


class Part(NamedTuple):
    """It has a process of its own, since a kernel that faults spoils its process's context."""

    title: str
    note: str
    arguments: str  # of Python
    most_seconds: float = 3600  # a kernel that deadlocks never returns


PARTS = (
    Part(
        "Tests",
        "Their kernels run on the card if it has their instructions, and else in the emulator.",
        "-m pytest -q --tb=short tests/codegen/cuda tests/schedule/test_gpu_rules.py",
    ),
    Part(
        "Times beside the profile's bounds",
        "A bound is for the typical card of the architecture, with empty caches. These sizes may"
        " stay in the level 2 cache, so a kernel can beat a bound that memory sets.",
        "benchmarks/gpu_bounds.py --card",
    ),
    Part("Times at full size, beside PyTorch", "Each is checked first.", "benchmarks/gpu.py"),
)


def outcome(part: Part) -> tuple[str, str]:
    """How a part ended, and what it printed."""
    try:
        done = subprocess.run(
            [sys.executable, *part.arguments.split()],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=part.most_seconds,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        status, output = f"STOPPED after {part.most_seconds:g} s", late.output or b""
    else:
        status = f"FAILED with status {done.returncode}" if done.returncode else "passed"
        output = done.stdout
    return status, output.decode(errors="replace").rstrip()


def check(report: Path, parts: Sequence[Part] = PARTS) -> None:
    """The report grows by a part at a time. The process fails with no card, or if a part does."""
    found = card()
    if found is None:
        sys.exit(
            f"There is no GPU ({why_no_card()}), so nothing was run and no report was written.\n"
            "`make test` runs the CUDA tests in the emulator, and benchmarks/gpu_bounds.py prints"
            " the profile's bounds."
        )
    text = f"# {found.name}: {found.architecture}, {found.multiprocessors} multiprocessors\n"
    try:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(text, encoding="utf-8")
    except OSError as error:
        sys.exit(f"The report cannot be written: {error}")
    failed = []
    for part in parts:
        print(f"{part.title} ...", end=" ", flush=True)
        status, output = outcome(part)
        print(status)
        text += f"\n## {part.title}: {status}\n\n{part.note}\n\n"
        text += f"````\n$ python {part.arguments}\n{output}\n````\n"
        report.write_text(text, encoding="utf-8")
        if status != "passed":
            failed.append(part.title)
    print(f"The report is in {report}.")
    if failed:
        sys.exit(f"These did not pass: {'; '.join(failed)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    check(parser.parse_args().report)


if __name__ == "__main__":
    main()
