"""From a program to a kernel."""

import re

from tir.analysis.limits import proof_budget
from tir.codegen.c.kernel import Kernel
from tir.codegen.cuda.driver import card
from tir.codegen.cuda.emit import emit
from tir.codegen.cuda.emulator import EmulatedKernel
from tir.codegen.cuda.kernel import CudaKernel
from tir.codegen.cuda.lower import lower
from tir.errors import BuildError
from tir.ir.program import Program
from tir.ir.stmt import For
from tir.ir.traversal import find, size_names
from tir.targets.registry import intrinsic_named

TARGETS = ("c", "cuda", "cuda:sm_80", "cuda:sm_90a")


def architecture_of(target: str, program: Program) -> str | None:
    """None for C. Plain "cuda" is the card's, or with no card, the oldest that has the program's
    intrinsics.
    """
    if not isinstance(target, str) or not re.fullmatch(r"c|cuda(:sm_(8[0679]|90a|1\d\d))?", target):
        raise BuildError(
            f"there is no target {target!r}; the targets are {', '.join(map(repr, TARGETS))}"
        )
    if target != "cuda":
        return target.partition(":")[2] or None
    needed = [
        intrinsic_named(loop.intrinsic).target.partition(":")[2]
        for loop in find(program.body, For)
        if loop.intrinsic
    ]
    return found.architecture if (found := card()) else max(["sm_80", *needed])


def can_run(architecture: str) -> bool:
    """Whether there is a card for kernels of this architecture."""
    return (found := card()) is not None and (
        found.architecture == architecture or not architecture.endswith("a")
    )


def build(program: Program, target: str = "c", emulate: bool = False) -> Kernel:
    """Compiles a program. With `emulate`, CUDA runs on the CPU; it has no effect on C."""
    if not isinstance(program, Program):
        advice = "; pass its .program" * hasattr(program, "program")
        raise BuildError(
            f"a kernel is built from a program, not a {type(program).__name__}{advice}"
        )
    architecture = architecture_of(target, program)
    if target == "cuda" and not emulate and not card():
        raise BuildError(
            "there is no GPU; run on the CPU with `emulate=True`, or compile for one by name, as in"
            ' "cuda:sm_80"'
        )
    with proof_budget(BuildError, len(list(find(program.body, For)))):
        if architecture is None:
            return Kernel(program)
        module = emit(lower(program, architecture), size_names(program.params), architecture)
        return (EmulatedKernel if emulate else CudaKernel)(program, module)
