"""From a program to a kernel."""

from tir.codegen.c.kernel import Kernel
from tir.errors import BuildError
from tir.stmt import Program

TARGETS = ("c",)


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise BuildError(f"there is no target {target!r}; the targets are {', '.join(map(repr, TARGETS))}")


def build(program: Program, target: str = "c", emulate: bool = False) -> Kernel:
    """Compiles a program. `emulate` has no effect on a target that this machine runs itself."""
    if not isinstance(program, Program):
        raise BuildError(
            f"build takes a program, not a {type(program).__name__}" + "; pass its .program" * hasattr(program, "program")
        )
    check_target(target)
    return Kernel(program)
