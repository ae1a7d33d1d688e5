"""A compiled program, as users hold it."""

from __future__ import annotations

import os
from typing import Any

from tir.codegen.benchmark import Timing, benchmark
from tir.codegen.c.runner import CRunner
from tir.codegen.cuda.emulator import EmulatedRunner
from tir.codegen.cuda.module import Module
from tir.codegen.cuda.nvrtc import Cubin
from tir.codegen.cuda.runner import CardRunner
from tir.codegen.export import Exported, export
from tir.codegen.runner import UNUSUAL, Runner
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
        if not answer and answer == 0:  # an empty key is false too
            return None
        if type(answer) is tuple:  # it says how to allocate the outputs that were left out
            outputs = [allocate(shape, dtype) for allocate, shape, dtype in answer]
            self(*args, *outputs)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._runner,)

    def __repr__(self) -> str:
        params = ", ".join(param.name for param in self.program.params)
        return f"<kernel {self.program.name}({params})>"

    def _repr_html_(self) -> str:
        from tir.ir.listing import source_listing  # Pygments is slow to load

        return source_listing(self.source).folded(repr(self))
