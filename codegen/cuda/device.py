"""One kernel as CUDA C++."""

import math
from dataclasses import replace

from tir.codegen.c.scalars import Code, Names, computed_as
from tir.codegen.c.statements import Statements, braced
from tir.codegen.cuda.nodes import Across, Atomic, Barrier, Shuffle
from tir.codegen.cuda.passes.memory import size_in_bytes
from tir.codegen.cuda.scalars import CudaScalars, fits_32_bits
from tir.codegen.nodes import Raw, TensorMap, allocated, bound_inside, stored_to
from tir.ir.arith import Ranges, interval, row_major, simplify, within
from tir.ir.expr import Expr, Load, Op, Scalar, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import REDUCERS, identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, MOST_STAGES, THREAD_AXES, For
from tir.ir.traversal import find, size_names, variables

MOST_BLOCKS = dict(zip(BLOCK_AXES, (2**31 - 1, 65535, 65535), strict=True))  # in one launch
SHARED_ALIGNMENT = 1024  # a swizzle's period


class Device(Statements):
    """`lines` is the function.

    `arguments` are the host's names for its parameters, and `maps` those of its tensor maps.
    """

    def __init__(
        self, program: Program, names: Names, name: str, kernel: For, ranges: Ranges
    ) -> None:
        super().__init__(program, names)
        loops = [kernel]
        while len(loops) < 6:
            loops.append(next(find(loops[-1].body, For)))
        self.extents, body = {loop.var: loop.stop for loop in loops}, loops[-1].body
        self.threads = math.prod(int(self.extents[axis]) for axis in THREAD_AXES)
        self.chunked = [
            axis
            for axis, most in MOST_BLOCKS.items()
            if interval(self.extents[axis], ranges)[1] > most
        ]
        own = list(allocated(body).values())
        self.variables = {
            buffer.name for buffer in own if buffer.scope == "local" and not buffer.shape
        }
        self.swizzles = {buffer.name: buffer.swizzle for buffer in own if buffer.scope == "shared"}
        self.maps = {
            one: f"tir_map{at}" for at, one in enumerate(dict.fromkeys(find(body, TensorMap)))
        }
        self.shared: dict[str, int] = {}  # the bytes of each part of shared memory

        written, inner = stored_to(body), {buffer.name for buffer in own}
        loads = {load.buffer: load.dtype for load in find(body, Load) if load.buffer not in inner}
        params = {
            names[one]: f"{dtype}*" if one in written else f"const {dtype}* __restrict__"
            for one, dtype in loads.items()
        }
        params |= {names[scalar.name]: str(scalar.dtype) for scalar in find(body, Scalar)}
        outer = sorted(
            one for one in variables(body) - bound_inside(body) - inner if "." not in one
        )
        params |= dict.fromkeys(
            [*(names[one] for one in (*size_names(body), *outer)), *map(first_block, self.chunked)],
            "i64",
        )
        params |= dict.fromkeys(self.maps.values(), "const __grid_constant__ TensorMap")
        start = []
        if any(node.name == "check" for node in find(body, Op)):
            params["tir_faults"], start = "int*", ["int& tir_fault = *tir_faults;"]
        self.has_checks, self.arguments = bool(start), list(params)
        ranges = {
            **ranges,
            **{one: (0, MOST_STAGES) for one in variables(body) if one.endswith(".slot")},
        }
        for loop in loops:
            ranges = within(ranges, loop.var, 0, loop.stop)
            if loop.var in variables(body):
                value = f"{first_block(loop.var)} + " * (loop.var in self.chunked) + loop.var
                start.append(
                    f"const {self.index_type(Var(loop.var), ranges=ranges)} {names[loop.var]} ="
                    f" {value};"
                )
        lines = self.body(body, ranges)
        start += ["unsigned char* const tir_shared = tir_shared_memory();"] * bool(self.shared)
        declared = ", ".join(f"{of} {one}" for one, of in params.items())
        # setmaxnreg needs the block to start with all of a multiprocessor's registers.
        bounds = f"{self.threads}{', 1' * any('tir_claim_registers' in line for line in lines)}"
        self.lines = braced(
            f'extern "C" __global__ void __launch_bounds__({bounds}) {name}({declared})',
            start + lines,
        )

    @property
    def shared_bytes(self) -> int:
        return sum(self.shared.values()) + SHARED_ALIGNMENT * bool(self.shared)

    def scalars(self, ranges: Ranges) -> CudaScalars:
        return CudaScalars(self.names, ranges, self.variables, self.swizzles)

    def index_type(self, *bounds: Expr, ranges: Ranges) -> str:
        return "i32" if all(fits_32_bits(bound, ranges) for bound in bounds) else "i64"

    def declaration(self, buffer: Buffer) -> str:
        name, dtype = self.names[buffer.name], buffer.dtype
        if buffer.scope == "shared":
            return f"{dtype}* const {name} = {self.room(buffer)};"
        if buffer.name in self.variables:
            return f"{dtype} {name} = 0;"
        return f"__align__(16) {dtype} {name}[{int(size_in_bytes(buffer)) // dtype.bytes}];"

    def room(self, buffer: Buffer) -> str:
        """A pointer to a part of shared memory."""
        unit, size = SHARED_ALIGNMENT if buffer.swizzle else 16, int(size_in_bytes(buffer))
        gap = -sum(self.shared.values()) % unit
        start = sum(self.shared.values()) + gap
        self.shared[buffer.name] = self.shared.get(buffer.name, 0) + gap + size + -size % unit
        return f"({buffer.dtype}*)(tir_shared + {start})"

    def part(self, raw: Raw, part: str | Expr | TensorMap, ranges: Ranges) -> str:
        if isinstance(part, Load):
            return "&" + CudaScalars(
                self.names, ranges, self.variables, self.swizzles if raw.swizzles else {}
            ).element(part)
        return (
            f"&{self.maps[part]}"
            if isinstance(part, TensorMap)
            else super().part(raw, part, ranges)
        )

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        match stmt:
            case Barrier(threads, fence):
                return [
                    *["tir_fence_async();"] * fence,
                    f"tir_sync(1, {threads});" if threads else "__syncthreads();",
                ]
            case Atomic(target, value, _, guards):
                term = self.scalars(ranges).converted(value, target.dtype).text
                line = (
                    f"tir_atomic(&{self.scalars(ranges).element(target)}, ({target.dtype})({term}),"
                    f" {self.combiner(stmt)});"
                )
                return self.guarded(guards, [line], ranges)
            case Shuffle(target, value):
                other = Code(
                    f"tir_shuffled({self.scalars(ranges).code(value).text}, {stmt.distance})",
                    target.dtype,
                )
                return super().statement(replace(stmt, value=other), ranges)
            case Across():
                return braced("", self.across(stmt, ranges))
            case For():
                can_break = not any(isinstance(one, Barrier | Across) for one in find(stmt, Stmt))
                before, head = self.head(stmt, ranges, can_break)
                before += ["#pragma unroll"] * (stmt.kind == "unrolled")
                return [
                    *before,
                    *braced(
                        head, self.body(stmt.body, within(ranges, stmt.var, stmt.start, stmt.stop))
                    ),
                ]
        return super().statement(stmt, ranges)

    def combiner(self, store: Atomic | Across) -> str:
        dtype = computed_as(store.target.dtype)
        combined = self.scalars({}).code(
            Op(REDUCERS[store.reducer or ""], (Code("tir_a", dtype), Code("tir_b", dtype)), dtype)
        )
        return f"[]({dtype} tir_a, {dtype} tir_b) -> {dtype} {{ return {combined.text}; }}"

    def across(self, stmt: Across, ranges: Ranges) -> list[str]:
        scalars, dtype = self.scalars(ranges), stmt.target.dtype
        counts = {
            axis: int(self.extents[axis]) for axis in THREAD_AXES[::-1] if self.extents[axis] != 1
        }
        counts |= {THREAD_AXES[0]: stmt.threads} if stmt.threads else {}
        order = sorted(
            counts, key=lambda axis: axis in stmt.axes
        )  # the members of a group are neighbours
        place = simplify(row_major(map(Var, order), [counts[axis] for axis in order]))
        members, threads = math.prod(counts[axis] for axis in stmt.axes), math.prod(counts.values())
        position = repr(place).replace("threadIdx", "(i32)threadIdx")
        shape = f"{members}, {threads}, {str(order == list(counts)).lower()}, {stmt.threads}"
        room = self.room(Buffer(f"{stmt.target.buffer} (tree)", dtype, (threads,)))
        total = Code("tir_total", dtype)
        # If no thread had a term, the target may not exist.
        tests = (*stmt.writers, op("!=", total, const(identity(stmt.reducer or "", dtype), dtype)))
        value = scalars.code(stmt.value).text
        line = (
            f"const {dtype} tir_total = tir_reduce<{shape}, {dtype}>({value},"
            f" {self.combiner(stmt)}, {room}, {position});"
        )
        return [line, *super().statement(replace(stmt, value=total, guards=tests), ranges)]


def first_block(axis: str) -> str:
    """Where one launch starts, along an axis that may need several."""
    return f"tir_first_{axis[-1]}"
