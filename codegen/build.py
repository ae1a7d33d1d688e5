"""From a program to a kernel."""

from collections.abc import Callable, Mapping
from typing import Any

from tir.analysis.limits import program_budget
from tir.codegen.c.runner import CRunner
from tir.codegen.cuda.driver import card
from tir.codegen.cuda.emit import emit
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.lower import lower
from tir.codegen.cuda.runner import CardRunner
from tir.codegen.freezing import with_frozen
from tir.codegen.kernel import Kernel
from tir.codegen.targets import as_target, runs_here
from tir.errors import BuildError
from tir.ir.program import Program
from tir.ir.stack import on_one_chunk
from tir.ir.traversal import size_names
from tir.targets.target import Target


def require_program(program: object) -> None:
    if not isinstance(program, Program):
        advice = "; pass its .program" if hasattr(program, "program") else ""
        raise BuildError(
            f"a kernel is built from a program, not a {type(program).__name__}{advice}"
        )


@on_one_chunk
def build(
    program: Program,
    target: str | Target = "c",
    emulate: bool = False,
    *,
    frozen: Mapping[str, Any] | None = None,
) -> Kernel:
    """Compiles a program. With `emulate`, CUDA runs on the CPU; it has no effect on C.

    `frozen` has arrays by the names of arguments, which the kernel then does not take. The nests
    that need nothing else run now, and the kernel keeps its own copy of what it needs.
    """
    require_program(program)
    if frozen is not None:
        program = with_frozen(program, frozen, lambda once: _runnable(once, target, emulate))
    machine = as_target(target, program)
    architecture = machine.architecture
    if target == "cuda" and not emulate and not card():
        raise BuildError(
            "there is no GPU; run on the CPU with `emulate=True`,"
            ' or compile for one by name, as in "cuda:sm_80"'
        )
    with program_budget(BuildError, program.body):
        if not machine.is_gpu:
            return Kernel(CRunner(program, machine))
        module = emit(lower(program, architecture), size_names(program.params), architecture)
        runner = EmulatedRunner if emulate else CardRunner
        return Kernel(runner(program, module, machine))


def _runnable(program: Program, target: str | Target, emulate: bool) -> Callable[..., Any]:
    """The target may be a machine that is not at hand."""
    machine = as_target(target, program)
    if runs_here(machine) or machine.is_gpu:
        return build(program, machine, emulate or not runs_here(machine))
    return build(program)
