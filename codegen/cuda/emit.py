"""A lowered program as its kernels and the host code that launches them."""

from collections.abc import Collection, Sequence

from tir.codegen.c.entry import Entry
from tir.codegen.c.scratch import Request
from tir.codegen.c.statements import braced
from tir.codegen.cuda.device import MOST_BLOCKS, SHARED_ALIGNMENT, Device, first_block
from tir.codegen.cuda.module import Module, most_shared_bytes
from tir.codegen.cuda.scalars import CudaNames
from tir.codegen.nodes import TensorMap
from tir.errors import TargetLimit
from tir.ir.arith import Ranges, product, simplify
from tir.ir.expr import Expr, op
from tir.ir.nodes import Stmt
from tir.ir.program import Program
from tir.ir.stmt import BLOCK_AXES, THREAD_AXES, For


def emit(program: Program, sizes: Collection[str], architecture: str) -> Module:
    host = _Host(program, sizes, architecture)
    host_text = host.file()  # which also collects the kernels
    sections = [['#include "tir.cuh"', *host.support]]
    sections += [device.lines for device in host.kernels.values()]
    device_text = "\n\n".join("\n".join(section) for section in sections) + "\n"
    return Module(device_text, host_text, tuple(host.kernels), architecture)


class _Host(Entry):
    header, export = "host.h", "TIR_EXPORT "

    def __init__(self, program: Program, sizes: Collection[str], architecture: str) -> None:
        super().__init__(program, sizes, CudaNames())
        self.architecture = architecture
        self.kernels: dict[str, Device] = {}
        self.support: dict[str, None] = {}
        if self.has_checks:
            self.scratch.reserve(Request("tir_faults_at", "tir_lines(4)"))

    def checked(self, body: list[str]) -> list[str]:
        if not self.has_checks:
            return [*body, "return 0;"]
        start = [
            "int* tir_faults = (int*)(tir_scratch + (i64)tir_faults_at);",
            "tir_clear_fault(tir_faults);",
        ]
        return [*start, *body, "return tir_read_fault(tir_faults);"]

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        if isinstance(stmt, For) and stmt.axis:
            return self.launch(stmt, ranges)
        return super().statement(stmt, ranges)

    def head(self, loop: For, ranges: Ranges, can_break: bool) -> tuple[list[str], str]:
        """The host learns of a failed check only at the end."""
        return super().head(loop, ranges, can_break=False)

    def launch(self, kernel: For, ranges: Ranges) -> list[str]:
        number, scalars = len(self.kernels), self.scalars(ranges)
        name = self.names[f"{self.program.name}_kernel{number}"]
        device = self.kernels[name] = Device(self.program, self.names, name, kernel, ranges)
        self.support, self.names.support = self.support | self.names.support, {}
        if device.shared_bytes > (most := most_shared_bytes(self.architecture)):
            parts = ", ".join(f"{part} {size}" for part, size in device.shared.items())
            raise TargetLimit(
                f"a block would need {device.shared_bytes} bytes of shared memory ({parts}, and"
                f" {SHARED_ALIGNMENT} to align); the limit on {self.architecture} is {most}"
            )
        lines = []
        for tensor_map, variable in device.maps.items():
            lines += self.tensor_map(tensor_map, variable, ranges)
        counts = {axis: scalars.code(device.extents[axis]).text for axis in BLOCK_AXES}
        lines += _launches(device, number, counts)

        # CUDA refuses an empty grid. A loop over chunks then has no iteration, and needs no test.
        whole = [axis for axis in BLOCK_AXES if axis not in device.chunked]
        tests = [simplify(op(">", device.extents[axis], 0), ranges) for axis in whole]
        open_tests = [test for test in tests if str(test) != "True"]
        return self.guarded(open_tests, braced("", lines), ranges)

    def tensor_map(self, of: TensorMap, variable: str, ranges: Ranges) -> list[str]:
        buffer, scalars = of.buffer, self.scalars(ranges)
        rank, element_bytes = len(buffer.shape), buffer.dtype.bytes
        strides = [product([element_bytes, *buffer.shape[axis + 1 :]]) for axis in range(rank)]
        arrays: dict[str, Sequence[Expr]] = {
            f"{variable}_extents": of.extents,
            f"{variable}_strides": strides,
            f"{variable}_box": of.box,
        }

        def definition(name: str) -> str:
            """TMA takes the innermost dimension first."""
            values = ", ".join(scalars.code(one).text for one in reversed(arrays[name]))
            return f"{name}[] = {{{values}}}"

        passed = f"{self.names[buffer.name]}, {element_bytes}, {rank}, {', '.join(arrays)}"
        return [
            f"TensorMap {variable};",
            f"const i64 {', '.join(map(definition, arrays))};",
            f"tir_tensor_map(&{variable}, {passed}, 128);",
        ]


def _launches(device: Device, number: int, counts: dict[str, str]) -> list[str]:
    """Launches a grid of `counts` blocks, in chunks along the axes that may pass CUDA's limits."""
    grid = dict(counts)
    for axis in device.chunked:
        grid[axis] = f"tir_min(({counts[axis]}) - {first_block(axis)}, {MOST_BLOCKS[axis]})"
    block = ", ".join(str(device.extents[axis]) for axis in THREAD_AXES)
    addresses = ", ".join(f"(void*)&{one}" for one in device.arguments) or "0"
    lines = [
        f"const i64 tir_grid[] = {{{', '.join(grid.values())}}}, tir_block[] = {{{block}}};",
        f"void* tir_args[] = {{{addresses}}};",
        f"tir_launch({number}, tir_grid, tir_block, {device.shared_bytes}, tir_args);",
    ]
    for axis in device.chunked:
        first = first_block(axis)
        head = f"for (i64 {first} = 0; {first} < ({counts[axis]}); {first} += {MOST_BLOCKS[axis]})"
        lines = braced(head, lines)
    return lines
