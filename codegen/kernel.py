"""A compiled program, as users hold it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from tir.codegen.benchmark import Timing, benchmark
from tir.codegen.c.runner import CRunner
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import Cubin
from tir.codegen.cuda.runner import CardRunner
from tir.codegen.export import Exported, export
from tir.codegen.frameworks.function import Function
from tir.codegen.runner import UNUSUAL, Runner
from tir.errors import CallError
from tir.ir.program import Program


class Kernel:
    """Call it with the program's arguments.

    Outputs at the end may be left out; they are then allocated and returned. `Kernel(program)`
    compiles for this machine's CPU, and `build` for any target.
    """

    def __init__(self, program: Program | Runner) -> None:
        runner = program if isinstance(program, Runner) else CRunner(program)
        self.program, self.target, self.source = runner.program, runner.target, runner.source
        self._runner, self._shortcut = runner, runner.shortcut

    def __call__(self, /, *args: Any, **sizes: int) -> Any:
        answer = UNUSUAL if sizes else self._shortcut(*args)
        if type(answer) is list:  # the outputs that were left out
            return answer[0] if len(answer) == 1 else tuple(answer)
        if type(answer) is tuple:  # the same, where they have yet to become JAX's arrays
            return self._runner.signature.results(args, [*args, *answer])
        if answer == 0:
            return None
        if type(answer) is bytes:  # the key of arguments whose types or shapes are new
            return self._runner.call(args, sizes, key=answer)
        if answer != UNUSUAL:
            raise self._runner.failure(answer)
        return self._runner.call(args, sizes, key=None)

    @property
    def module(self) -> Module:
        """A CUDA kernel's device code and host code."""
        if not isinstance(self._runner, CardRunner | EmulatedRunner):
            raise AttributeError("only a CUDA kernel has a module")
        return self._runner.module

    @property
    def cubin(self) -> Cubin:
        """The machine code of a kernel for a card, and the compiler's report on it."""
        if not isinstance(self._runner, CardRunner):
            raise AttributeError("only a CUDA kernel that is not emulated has a cubin")
        return self._runner.cubin

    def scratch_bytes(self, /, **sizes: int) -> int:
        """The memory that a call needs for temporaries at these sizes, with all its threads."""
        solved = self._runner.signature.solve({}, sizes)
        return self._runner.scratch_bytes(self._runner.size_list(solved))

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> Exported:
        """Writes `<name>.c` (or `.cu`) and `<name>.h`, which need nothing of this project.

        They give the functions `<name>_run` and `<name>_scratch_bytes`. The name is the program's
        unless one is given. Large constants go in a third file, beside the source.
        """
        code = self.module if self.target.is_gpu else self.source
        return export(self._runner.signature, code, folder, name, self.target)

    def benchmark(
        self, /, *args: Any, seconds: float = 0.5, flops: float | None = None, **sizes: int
    ) -> Timing:
        """Times calls for about `seconds`, and changes no argument.

        It takes the arguments of a call, or only sizes, for which it makes random arguments.
        `flops` replaces the count of operations that the program gives.
        """
        return benchmark(self._runner, args, sizes, seconds, flops)

    def as_torch(self, backward: Kernel | None = None) -> Any:
        """The kernel as an operator of PyTorch, which takes the inputs and gives the outputs.

        It works under `torch.compile`, `torch.export` and `torch.vmap`. `backward` is a kernel from
        the inputs and the outputs' gradients to the inputs' gradients.
        """
        from tir.codegen.frameworks.torch_operator import operator_for

        return operator_for(_function(self), None if backward is None else _function(backward))

    def as_jax(self, backward: Kernel | None = None) -> Callable[..., Any]:
        """The kernel as a function of JAX, which takes the inputs and gives what it writes.

        It works under `jit` and `vmap`, and with a `backward` as for `as_torch`, under `grad`.
        """
        from tir.codegen.frameworks.jax_function import function_for

        return function_for(_function(self), None if backward is None else _function(backward))

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._runner,)

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.program.params)
        return f"<kernel {self.program.name}({params})>"

    def _repr_html_(self) -> str:
        from tir.ir.listing import source_listing  # Pygments is slow to load

        return source_listing(self.source).folded(repr(self))


def _function(kernel: object) -> Function:
    if not isinstance(kernel, Kernel):
        raise CallError(f"backward must be a kernel from `build`, not a {type(kernel).__name__}")
    return Function(kernel, kernel._runner)
