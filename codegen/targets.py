"""From a target's name to its record, and whether this machine can run its kernels."""

from dataclasses import replace

from tir.codegen.c.host import has_instructions, host_cpu
from tir.codegen.cuda.driver import card
from tir.errors import BuildError, suggestion
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find
from tir.targets.machines import CPUS, GPU_NAME, gpu
from tir.targets.registry import intrinsic_named
from tir.targets.target import Target

NAMES = ("c", *CPUS, "cuda", "cuda:sm_80", "cuda:sm_90a")


def as_target(target: str | Target, program: Program | None = None) -> Target:
    """The record of the machine that a name stands for. A Target is returned as it is.

    "c" is this machine's CPU, and "cuda" its card. With no card, "cuda" is the oldest architecture
    that has the intrinsics of `program`.
    """
    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        if target == "c":
            return host_cpu()
        if target in CPUS:
            return CPUS[target]
        if target == "cuda":
            found = card()
            return _gpu_here(found.architecture if found else _oldest_architecture(program))
        if GPU_NAME.fullmatch(target):
            return _gpu_here(target.partition(":")[2])
    known = ", ".join(map(repr, NAMES))
    advice = suggestion(target, NAMES)
    raise BuildError(f"there is no target {target!r}; the targets are {known}{advice}")


def runs_here(target: Target) -> bool:
    """Whether this machine has a CPU or a card that executes the target's own instructions."""
    if not target.is_gpu:
        return has_instructions(target)
    found = card()
    return found is not None and found.can_run(target.architecture)


def _gpu_here(architecture: str) -> Target:
    """If this machine has a card, grids are sized for that one."""
    typical, found = gpu(architecture), card()
    return replace(typical, multiprocessors=found.multiprocessors) if found else typical


def _oldest_architecture(program: Program | None) -> str:
    needed = ["sm_80"]
    for loop in find(program.body if program else (), For):
        if loop.intrinsic:
            needed.append(intrinsic_named(loop.intrinsic).target.partition(":")[2])
    return max(needed)
