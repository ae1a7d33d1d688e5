"""Prints the mix of instructions in the hot loops of kernels, side by side. It needs no card.

A kernel is a case of gpu_cases.py, as in "f16 4096 x 4096 x 4096", or a cubin's path. The start of
a case's name is enough.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_binary_utility
from gpu_cases import CASES

LINE = re.compile(r"(?m)^(\.L\w+):|^\s+/\*\w+\*/\s+(@\S+ )?([\w.]+)([^;]*);")
# Of the suffixes, only an access's width and a tensor core's shape tell instructions apart.
KEPT_SUFFIX = re.compile(r"^(LD|ST)\w*\b.*?(\.(?:64|128))\b|^[HI]G?MMA(\.\w+)")
TENSOR_CORES = ("HMMA", "HGMMA", "IMMA", "IGMMA")


class Instruction(NamedTuple):
    name: str
    is_predicated: bool
    target: int | None  # of a branch: an instruction's number


class Mix(NamedTuple):
    """The instructions of one iteration."""

    always: Counter[str]
    sometimes: int  # those that a branch may skip, as for a mask at an edge


def kernels(cubin: bytes) -> list[list[Instruction]]:
    tool = find_nvidia_binary_utility("nvdisasm")
    if tool is None:
        sys.exit("This needs NVIDIA's disassembler: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        listing = subprocess.check_output([tool, "--print-code", file.name], text=True)
    return [parsed(section) for section in re.split(r"\.section\s+\.text\.", listing)[1:]]


def parsed(listing: str) -> list[Instruction]:
    lines: list[tuple[str, str, str]] = []
    labels = {}
    for label, predicate, opcode, operands in LINE.findall(listing):
        if label:
            labels[label] = len(lines)
        else:
            lines.append((predicate, opcode, operands))
    instructions = []
    for predicate, opcode, operands in lines:
        name, kept = opcode.partition(".")[0], KEPT_SUFFIX.match(opcode)
        label = re.search(r"\.L\w+", operands)
        target = labels[label[0]] if label and name == "BRA" else None
        suffix = (kept[2] or kept[3]) if kept else ""
        instructions.append(Instruction(name + suffix, bool(predicate), target))
    return instructions


def loops(code: list[Instruction]) -> list[range]:
    """A branch back over an exit is no loop: it returns from a wait that lies out of line."""
    exits = [at for at, one in enumerate(code) if one.name == "EXIT" and not one.is_predicated]
    spans = [range(one.target, at + 1) for at, one in enumerate(code) if one.target is not None]
    return [span for span in spans if span and not any(at in span for at in exits)]


def heat(code: list[Instruction], loop: range, all_loops: list[range]) -> tuple[int, int, int]:
    """The products, and then the loads, that a loop has outside its inner loops."""
    inner = [other for other in all_loops if other.start in loop and other.stop < loop.stop]
    names = [code[at].name for at in loop if not any(at in other for other in inner)]
    on_tensor_cores = sum(name.startswith(TENSOR_CORES) for name in names)
    return on_tensor_cores, names.count("FFMA"), sum(name.startswith("LD") for name in names)


def hot_loop(cubin: bytes) -> Mix:
    """The loop with the most products, in any of a cubin's kernels."""
    candidates = []
    for code in kernels(cubin):
        found = loops(code)
        candidates += [(heat(code, loop, found), code, loop) for loop in found]
    if not candidates:
        return Mix(Counter(), 0)
    _, code, loop = max(candidates, key=lambda candidate: candidate[0])
    skippable: set[int] = set()
    for at in loop:
        target = code[at].target
        if target is not None and target in loop:
            skipped = range(at + 1, target)
            if not any(code[other].name.startswith(TENSOR_CORES) for other in skipped):
                skippable.update(skipped)
    return Mix(Counter(code[at].name for at in loop if at not in skippable), len(skippable))


def cubin_of(kernel: str, target: str) -> bytes:
    if kernel.endswith(".cubin") and Path(kernel).is_file():
        return Path(kernel).read_bytes()
    for case in CASES:
        if str(case).startswith(kernel):
            return bytes(case.built(target).cubin.data)
    sys.exit(f"{kernel!r} is no cubin's path, and none of: {', '.join(map(str, CASES))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="+")
    parser.add_argument("--target", default="cuda:sm_90a", help="for the cases")
    options = parser.parse_args()
    mixes = [hot_loop(cubin_of(kernel, options.target)) for kernel in options.kernels]
    print("instruction", *options.kernels, sep=" | ")
    for name, _ in sum((mix.always for mix in mixes), Counter[str]()).most_common():
        print(name, *(mix.always[name] for mix in mixes), sep=" | ")
    print("in each iteration", *(mix.always.total() for mix in mixes), sep=" | ")
    print("more, behind branches", *(mix.sometimes for mix in mixes), sep=" | ")


if __name__ == "__main__":
    main()
