"""The frame of a C file, and its scratch memory.

It exports `int tir_entry(void* const* arguments, const i64* sizes, char* scratch)`, which returns 0
or the code of a failed check, and `f64 tir_scratch_bytes(const i64* sizes)`. The arguments are the
program's parameters, and then all its constants.
"""

import math
from collections.abc import Collection

from tir.codegen.c.code import UNARY
from tir.codegen.c.names import Names
from tir.codegen.c.scratch import ALWAYS, Request, Scratch, lives
from tir.codegen.c.statements import Statements, braced
from tir.codegen.nodes import allocated
from tir.ir.arith import simplify
from tir.ir.expr import Scalar, op
from tir.ir.program import Buffer, Program

LIKELY_EXTENT = 1024  # of a symbolic size, for choosing which temporaries share memory


class Entry(Statements):
    header, export = "tir.h", ""

    def __init__(self, program: Program, sizes: Collection[str], names: Names) -> None:
        super().__init__(program, names)
        self.params = (*program.params, *program.constants)
        self.sizes = sizes
        self.scratch = Scratch()
        self.in_threads = False  # whether the statements being written are in a parallel loop
        self.functions: list[list[str]] = []  # that the kernel's function calls
        lives_of = lives(program.body)
        self.lives = {name: lives_of.get(name, range(0)) for name in allocated(program.body)}

    def checked(self, body: list[str]) -> list[str]:
        """A function's body, with what it returns."""
        if self.has_checks:
            return ["int tir_fault = 0;", *body, "return tir_fault;"]
        return [*body, "return 0;"]

    def file(self) -> str:
        name = self.names[f"{self.program.name}_kernel"]
        kernel = braced(f"static int {self.prototype(name)}", self.function_body())

        passed = [*self.unpacked_arguments(), "scratch"]
        entry_head = "int tir_entry(void* const* arguments, const i64* sizes, char* scratch)"
        entry = braced(self.export + entry_head, [f"return {name}({', '.join(passed)});"])
        scratch_head = "f64 tir_scratch_bytes(const i64* tir_sizes)"
        scratch_bytes = braced(self.export + scratch_head, self.scratch_bytes_body())
        sections = self.arranged([kernel, entry, scratch_bytes])
        return "\n\n".join("\n".join(section) for section in sections) + "\n"

    def arranged(self, frame: list[list[str]]) -> list[list[str]]:
        """All sections of the file, given its last three functions."""
        top = [f'#include "{self.header}"', *self.names.support]
        return [top, *self.functions, *frame]

    def c_type(self, param: Buffer | Scalar) -> str:
        if isinstance(param, Scalar):
            return str(param.dtype)
        return f"{param.dtype}*" if param.name in self.written else f"const {param.dtype}*"

    def prototype(self, name: str) -> str:
        declared = []
        for param in self.params:
            qualifier = " __restrict" if isinstance(param, Buffer) else ""
            declared.append(f"{self.c_type(param)}{qualifier} {self.names[param.name]}")
        declared += [f"i64 {self.names[size]}" for size in self.sizes]
        return f"{name}({', '.join([*declared, 'char* tir_scratch'])})"

    def unpacked_arguments(self) -> list[str]:
        passed = []
        for at, param in enumerate(self.params):
            cast = f"({self.c_type(param)})" if isinstance(param, Buffer) else f"*({param.dtype}*)"
            passed.append(f"{cast}arguments[{at}]")
        return passed + [f"sizes[{at}]" for at in range(len(self.sizes))]

    def function_body(self) -> list[str]:
        """Writing it finds the temporaries, so it comes before `scratch_bytes_body`."""
        statements = self.checked(self.body(self.program.body, {}))
        starts, aliases, _ = self.scratch.layout()
        return [*starts, *aliases, *statements]

    def scratch_bytes_body(self) -> list[str]:
        """The lines of a function of `tir_sizes`."""
        starts, _, total = self.scratch.layout()
        sizes = [
            f"const i64 {self.names[size]} = tir_sizes[{at}];" for at, size in enumerate(self.sizes)
        ]
        return [*sizes, *starts, f"return {total};"] if starts else ["return 0;"]

    def declaration(self, buffer: Buffer) -> str:
        """The pointer is not `restrict`, as other temporaries use its memory at other times."""
        name, dtype = self.names[buffer.name], buffer.dtype
        extents = [simplify(op("maximum", extent, 0)) for extent in buffer.shape]
        factors = [self.scalars({}).code(extent).within(UNARY) for extent in extents]
        likely = [extent if isinstance(extent, int) else LIKELY_EXTENT for extent in extents]
        request = Request(
            offset=f"tir_{'own' if self.in_threads else 'shared'}_{name}_at",
            size=f"tir_lines({' * '.join([f'{dtype.bytes}.0', *factors])})",
            life=self.lives.get(buffer.name, ALWAYS),
            dtype=dtype,
            likely_size=dtype.bytes * math.prod(likely),
            is_constant=all(isinstance(extent, int) for extent in extents),
        )
        return f"{dtype}* {name} = ({dtype}*)({self.scratch.reserve(request, self.in_threads)});"
