"""An exported kernel's constants: one array of bytes, in its source or in a file beside it."""

from tir.codegen.runner import CONSTANT_ALIGNMENT
from tir.ir.program import Program

MOST_IN_SOURCE = 64 << 10  # bytes; as text, each takes four
BYTES_IN_A_LINE = 32


class Constants:
    """`symbol` names the array in C, and `offsets` says where each constant starts in it."""

    def __init__(self, program: Program, stem: str) -> None:
        self.symbol = f"tir_constants_{stem}"
        self.offsets: list[int] = []
        self.data = bytearray()
        for constant in program.constants:
            self.data += bytes(-len(self.data) % CONSTANT_ALIGNMENT)
            self.offsets.append(len(self.data))
            self.data += constant.data

    @property
    def need_a_file(self) -> bool:
        return len(self.data) > MOST_IN_SOURCE

    def definition(self) -> list[str]:
        if not self.offsets:
            return []
        if self.need_a_file:
            return [
                f"#define TIR_DATA {self.symbol}",
                f"#define TIR_DATA_BYTES {len(self.data)}",
                '#include "data.h"',
            ]
        # Compilers read a string a hundred times faster than a list of numbers.
        lines = []
        for start in range(0, len(self.data), BYTES_IN_A_LINE):
            row = self.data[start : start + BYTES_IN_A_LINE]
            escapes = "".join(f"\\x{byte:02x}" for byte in row)
            lines.append(f'  "{escapes}"')
        aligned = f"__attribute__((aligned({CONSTANT_ALIGNMENT})))"
        return [f'static const char {self.symbol}[] {aligned} = ""', *lines, ";"]
