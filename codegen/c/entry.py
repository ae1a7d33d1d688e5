"""The frame of a C file, and its scratch memory.

It exports `int tir_entry(void* const* arguments, const i64* sizes, char* scratch)`, which returns 0
or the code of a failed check, and `f64 tir_scratch_bytes(const i64* sizes)`. The arguments are the
program's parameters, and then all its constants.
"""

from collections.abc import Collection

from tir.codegen.c.scalars import UNARY, Names
from tir.codegen.c.statements import Statements, braced
from tir.ir.arith import simplify
from tir.ir.expr import Scalar, op
from tir.ir.program import Buffer, Program
from tir.ir.tree import touched


class Entry(Statements):
    header, export = "tir.h", ""

    def __init__(self, program: Program, sizes: Collection[str], names: Names) -> None:
        super().__init__(program, names)
        self.sizes, self.in_threads = sizes, False
        self.scratch: dict[bool, dict[str, str]] = {
            False: {},
            True: {},
        }  # sizes in bytes, by whether each thread has its own
        self.functions: list[list[str]] = []

    def checked(self, body: list[str]) -> list[str]:
        return (
            ["int tir_fault = 0;", *body, "return tir_fault;"]
            if self.has_checks
            else [*body, "return 0;"]
        )

    def file(self) -> str:
        names, params = self.names, (*self.program.params, *self.program.constants)
        types = [
            (
                str(one.dtype)
                if isinstance(one, Scalar)
                else f"{'' if one.name in self.written else 'const '}{one.dtype}*"
            )
            for one in params
        ]
        declared = [
            f"{of}{' __restrict' * of.endswith('*')} {self.parameter(one)}"
            for of, one in zip(types, params, strict=True)
        ]
        sizes = [f"i64 {names[size]}" for size in self.sizes]
        constants = [
            one for one in self.program.constants if one.name in touched(self.program.body)
        ]
        body = self.checked(
            [
                *(line for one in constants for line in self.constant(one)),
                *self.body(self.program.body, {}),
            ]
        )
        function, (parts, total) = names[f"{self.program.name}_kernel"], self.scratch_parts()
        passed = [
            f"({of})arguments[{at}]" if of.endswith("*") else f"*({of}*)arguments[{at}]"
            for at, of in enumerate(types)
        ]
        passed += [*(f"sizes[{at}]" for at in range(len(sizes))), "scratch"]
        body = [*parts, *body]
        sections = [
            [f'#include "{self.header}"', *names.support],
            *self.functions,
            braced(
                f"static int {function}({', '.join([*declared, *sizes, 'char* tir_scratch'])})",
                body,
            ),
            braced(
                f"{self.export}int tir_entry(void* const* arguments, const i64* sizes, char*"
                " scratch)",
                [f"return {function}({', '.join(passed)});"],
            ),
            braced(
                f"{self.export}f64 tir_scratch_bytes(const i64* tir_sizes)",
                [
                    *(f"const {size} = tir_sizes[{at}];" for at, size in enumerate(sizes) if parts),
                    *parts,
                    f"return {total};",
                ],
            ),
        ]
        return "\n\n".join("\n".join(section) for section in sections) + "\n"

    def parameter(self, param: Buffer | Scalar) -> str:
        """The name under which a parameter or a constant comes into the function."""
        return self.names[param.name]

    def constant(self, buffer: Buffer) -> list[str]:
        """What makes a constant ready for use."""
        return []

    def scratch_parts(self) -> tuple[list[str], str]:
        """Declarations of where each temporary starts in the scratch memory, and its whole size.

        Each thread's own come last.
        """
        lines, end = [], "0"
        for slot, size in (self.scratch[False] | self.scratch[True]).items():
            lines.append(f"const f64 tir_{slot}_at = {end};")
            end = f"tir_{slot}_at + {size}"
        if not self.scratch[True]:
            return lines, end
        first = f"tir_{next(iter(self.scratch[True]))}_at"
        return [
            *lines,
            f"const f64 tir_own = {end} - {first};",
        ], f"{first} + omp_get_max_threads() * tir_own"

    def declaration(self, buffer: Buffer) -> str:
        name, dtype, shape = self.names[buffer.name], buffer.dtype, buffer.shape
        extents = [
            self.scalars({}).code(simplify(op("maximum", extent, 0))).within(UNARY)
            for extent in shape
        ]
        slot = f"{'own' if self.in_threads else 'shared'}_{name}"
        self.scratch[self.in_threads][slot] = (
            f"tir_lines({' * '.join([f'{dtype.bytes}.0', *extents])})"
        )
        own = " + omp_get_thread_num() * tir_own" * self.in_threads
        return f"{dtype}* __restrict {name} = ({dtype}*)(tir_scratch + (i64)(tir_{slot}_at{own}));"
