"""One kernel as CUDA C++."""

import math
from dataclasses import replace

from tir.codegen.c.code import Code
from tir.codegen.c.names import Names
from tir.codegen.c.statements import Statements, braced
from tir.codegen.cuda.nodes import Across, Atomic, Barrier, Roles, Shuffle
from tir.codegen.cuda.passes.memory import size_in_bytes
from tir.codegen.cuda.scalars import CudaScalars, fits_32_bits
from tir.codegen.nodes import Raw, Store, TensorMap, allocated, bound_inside, stored_to
from tir.ir.arith import Ranges, interval, row_major, simplify, within
from tir.ir.dtypes import boolean, f32
from tir.ir.expr import Expr, Load, Op, Scalar, Var, const, op
from tir.ir.nodes import Stmt
from tir.ir.operators import REDUCERS, identity
from tir.ir.program import Buffer, Program
from tir.ir.stmt import BLOCK_AXES, MOST_STAGES, THREAD_AXES, THREAD_GROUPS, Body, For
from tir.ir.traversal import find, size_names, variables

MOST_BLOCKS = dict(zip(BLOCK_AXES, (2**31 - 1, 65535, 65535), strict=True))  # in one launch
SHARED_ALIGNMENT = 1024  # a swizzle's period
ZERO = const(0.0, f32)


class Device(Statements):
    """Writes one kernel, whose text is then in `lines`.

    `kernel` is the outermost of six loops, one for each axis of the blocks and of the threads.
    `arguments` are the host's names for the parameters, and `maps` those of the tensor maps.
    """

    def __init__(
        self, program: Program, names: Names, name: str, kernel: For, ranges: Ranges
    ) -> None:
        super().__init__(program, names)
        loops = [kernel]
        while len(loops) < len(BLOCK_AXES) + len(THREAD_AXES):
            loops.append(next(find(loops[-1].body, For)))
        self.extents, body = {loop.var: loop.stop for loop in loops}, loops[-1].body
        self.threads = math.prod(int(self.extents[axis]) for axis in THREAD_AXES)
        # The axes that may have more blocks than one launch can.
        self.chunked = [
            axis
            for axis, most in MOST_BLOCKS.items()
            if interval(self.extents[axis], ranges)[1] > most
        ]
        own = allocated(body).values()
        self.variables = {one.name for one in own if one.scope == "local" and not one.shape}
        self.fragments = {one.name for one in own if one.scope == "fragment" and one.dtype is f32}
        self.swizzles = {one.name: one.swizzle for one in own if one.scope == "shared"}
        tensor_maps = dict.fromkeys(find(body, TensorMap))
        self.maps = {one: f"tir_map{number}" for number, one in enumerate(tensor_maps)}
        self.shared: dict[str, int] = {}  # the bytes of each part of shared memory
        self.has_checks = any(node.name == "check" for node in find(body, Op))

        params = self.parameters(body)
        self.arguments = list(params)
        lines = self.function_body(loops, ranges)
        bounds = str(self.threads)
        if any("tir_claim_registers" in line for line in lines):
            bounds += ", 1"  # setmaxnreg needs the block to have all a multiprocessor's registers
        declared = ", ".join(f"{of} {param}" for param, of in params.items())
        limits = f"__launch_bounds__({bounds})"
        if any(line.strip() == "tir_cluster_sync();" for line in lines):
            limits = f"__cluster_dims__(2, 1, 1) {limits}"
        head = f'extern "C" __global__ void {limits} {name}({declared})'
        self.lines = braced(head, lines)

    def parameters(self, body: Body) -> dict[str, str]:
        """The type of all that the body takes from the host, by name."""
        names, params = self.names, {}
        written, own = stored_to(body), set(allocated(body))
        for load in find(body, Load):
            if load.buffer in own:
                continue
            if load.buffer in written:
                params[names[load.buffer]] = f"{load.dtype}*"
            else:
                params[names[load.buffer]] = f"const {load.dtype}* __restrict__"
        for scalar in find(body, Scalar):
            params[names[scalar.name]] = str(scalar.dtype)
        # A name with a dot, such as threadIdx.x, is not one of the host's loops.
        free = variables(body) - bound_inside(body) - own
        host_variables = sorted(name for name in free if "." not in name)
        for integer in (*size_names(body), *host_variables):
            params[names[integer]] = "i64"
        for axis in self.chunked:
            params[first_block(axis)] = "i64"
        for tensor_map in self.maps.values():
            params[tensor_map] = "const __grid_constant__ TensorMap"
        if self.has_checks:
            params["tir_faults"] = "int*"
        return params

    def function_body(self, loops: list[For], ranges: Ranges) -> list[str]:
        """The statements inside the six loops, after the declarations that they need."""
        body, start = loops[-1].body, []
        if self.has_checks:
            start.append("int& tir_fault = *tir_faults;")
        used = variables(body)
        slots = {name: (0, MOST_STAGES) for name in used if name.endswith(".slot")}
        ranges = {**ranges, **slots}
        for loop in loops:
            axis, ranges = loop.var, within(ranges, loop.var, 0, loop.stop)
            if axis in used:
                value = f"{first_block(axis)} + {axis}" if axis in self.chunked else axis
                of = self.index_type(Var(axis), ranges=ranges)
                start.append(f"const {of} {self.names[axis]} = {value};")
        lines = self.body(body, ranges)
        if self.shared:  # which writing the body has filled
            start.append("unsigned char* const tir_shared = tir_shared_memory();")
        return start + lines

    @property
    def shared_bytes(self) -> int:
        return sum(self.shared.values()) + SHARED_ALIGNMENT if self.shared else 0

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
        """Reserves a part of shared memory, and returns a pointer to it."""
        unit = SHARED_ALIGNMENT if buffer.swizzle else 16
        used, size = sum(self.shared.values()), int(size_in_bytes(buffer))
        gap_before, gap_after = -used % unit, -size % unit
        self.shared[buffer.name] = self.shared.get(buffer.name, 0) + gap_before + size + gap_after
        return f"({buffer.dtype}*)(tir_shared + {used + gap_before})"

    def part(self, raw: Raw, part: str | Expr | TensorMap, ranges: Ranges) -> str:
        if isinstance(part, Load):
            swizzles = self.swizzles if raw.swizzles else {}
            return "&" + CudaScalars(self.names, ranges, self.variables, swizzles).element(part)
        if isinstance(part, TensorMap):
            return f"&{self.maps[part]}"
        return super().part(raw, part, ranges)

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        match stmt:
            case Barrier(threads, fence):
                wait = f"tir_sync(1, {threads});" if threads else "__syncthreads();"
                return ["tir_fence_async();", wait] if fence else [wait]
            case Atomic(target, value, _, guards):
                scalars = self.scalars(ranges)
                term = f"({target.dtype})({scalars.converted(value, target.dtype).text})"
                operands = f"&{scalars.element(target)}, {term}"
                line = f"tir_atomic({operands}, {self.combiner(stmt)});"
                if stmt.reducer == "sum" and self.has_atomic_sum(target):
                    line = f"tir_atomic_sum({operands});"
                return self.guarded(guards, [line], ranges)
            case Shuffle(target, value):
                own = self.scalars(ranges).code(value).text
                other = Code(f"tir_shuffled({own}, {stmt.distance})", target.dtype)
                return super().statement(replace(stmt, value=other), ranges)
            case Roles(Op("<", (Var(), int(threads)))):
                by_warp = Code(f"tir_warp() < {threads // THREAD_GROUPS['warp']}", boolean)
                return super().statement(replace(stmt, test=by_warp), ranges)
            case Across():
                return braced("", self.across(stmt, ranges))
            case Store(target, value, None) if target.buffer in self.fragments and value == ZERO:
                return super().statement(replace(stmt, value=Code("tir_zero()", f32)), ranges)
            case For():
                # A thread that left the loop early would keep the others waiting.
                can_break = not any(isinstance(one, Barrier | Across) for one in find(stmt, Stmt))
                before, head = self.head(stmt, ranges, can_break)
                if stmt.kind == "unrolled":
                    before.append("#pragma unroll")
                inside = within(ranges, stmt.var, stmt.start, stmt.stop)
                return [*before, *braced(head, self.body(stmt.body, inside))]
        return super().statement(stmt, ranges)

    def has_atomic_sum(self, target: Load) -> bool:
        """The card's own addition to an f32 in global memory would flush denormals to zero."""
        if target.dtype.is_float and target.dtype.bytes == 4:
            return target.buffer in self.shared
        return target.dtype.bytes >= 4

    def combiner(self, store: Atomic | Across) -> str:
        """The store's reducer, as a lambda of two values."""
        dtype = store.target.dtype.computed_as
        operands = Code("tir_a", dtype), Code("tir_b", dtype)
        combined = self.scalars({}).code(Op(REDUCERS[store.reducer or ""], operands, dtype))
        return f"[]({dtype} tir_a, {dtype} tir_b) -> {dtype} {{ return {combined.text}; }}"

    def across(self, stmt: Across, ranges: Ranges) -> list[str]:
        """Combines a value over each group of threads that differ only along `stmt.axes`."""
        dtype = stmt.target.dtype
        axes = [axis for axis in reversed(THREAD_AXES) if self.extents[axis] != 1]
        counts = {axis: int(self.extents[axis]) for axis in axes}
        if stmt.threads:
            counts[THREAD_AXES[0]] = stmt.threads
        # The threads are numbered so that the members of a group are neighbours.
        order = sorted(counts, key=lambda axis: axis in stmt.axes)
        number = simplify(row_major(map(Var, order), [counts[axis] for axis in order]))
        position = repr(number).replace("threadIdx", "(i32)threadIdx")
        is_cards_order = str(order == list(counts)).lower()
        members, threads = math.prod(counts[axis] for axis in stmt.axes), math.prod(counts.values())
        function = f"tir_reduce<{members}, {threads}, {is_cards_order}, {stmt.threads}, {dtype}>"
        room = self.room(Buffer(f"{stmt.target.buffer} (tree)", dtype, (threads,)))
        value = self.scalars(ranges).code(stmt.value).text
        reduction = f"{function}({value}, {self.combiner(stmt)}, {room}, {position})"

        total, neutral = Code("tir_total", dtype), const(identity(stmt.reducer or "", dtype), dtype)
        # If no thread had a term, the target may not exist.
        store = replace(stmt, value=total, guards=(*stmt.writers, op("!=", total, neutral)))
        return [f"const {dtype} tir_total = {reduction};", *super().statement(store, ranges)]


def first_block(axis: str) -> str:
    """Where one launch starts, along an axis that may need several."""
    return f"tir_first_{axis[-1]}"
