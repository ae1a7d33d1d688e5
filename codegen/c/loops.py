"""What C for a CPU has beyond the common statements: vectors, threads, tiles and the stack."""

import math
from collections.abc import Collection
from dataclasses import replace

from tir.codegen.c.entry import Entry
from tir.codegen.c.live_lanes import live_lanes
from tir.codegen.c.names import Names
from tir.codegen.c.scalar_loops import must_keep_order, must_stay_inside, must_stay_scalar
from tir.codegen.c.statements import braced
from tir.codegen.c.tasks import Tasks
from tir.codegen.c.vectors import Vectors
from tir.codegen.nodes import (
    Alloc,
    Check,
    Prefetch,
    Raw,
    Store,
    Transpose,
    allocated,
    bound_inside,
    has_check,
    stored_to,
)
from tir.ir.arith import Ranges, interval, is_affine, within
from tir.ir.expr import Expr, Load, Scalar, all_of, negate
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import Body, For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import touched

MOST_ON_STACK = 4096  # bytes, of one temporary
STACK_BUDGET = 65536  # bytes, of all temporaries of a function
# From this many accumulators and iterations on, a tile gets a function of its own.
TILE_ACCUMULATORS, TILE_ITERATIONS = 6, 32
FEW_VECTORS = range(2, 9)  # a loop over so many is not worth its branches


def _is_one_vector(body: Body) -> bool:
    return len(body) == 1 and isinstance(body[0], For) and body[0].kind == "vectorized"


class Loops(Entry):
    def __init__(
        self, program: Program, sizes: Collection[str], names: Names, tile_prefix: str = "tir_tile"
    ) -> None:
        super().__init__(program, sizes, names)
        buffers = allocated(program.body).values()
        self.registers = {buffer.name for buffer in buffers if buffer.scope == "register"}
        self.live_lanes = live_lanes(program.body, self.registers)
        self.variables = {buffer.name for buffer in buffers if set(buffer.shape) <= {1}}
        self.local = set(self.registers)  # and those on the stack, as they are declared
        self.stack_bytes = 0
        self.tile_prefix = tile_prefix
        self.in_tile = False
        self.exits = 0  # the parallel loops so far that have a label for failed checks

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        match stmt:
            case Prefetch(corner) if corner.buffer not in self.variables:
                offset = self.scalars(ranges).code(corner.indices[0]).text
                return [f"tir_prefetch({self.names[corner.buffer]}, {offset});"]
            case Alloc() if self.is_tile(stmt, ranges):
                return self.tile(stmt, ranges)
            case Check(test, guards):
                fails = self.scalars(ranges).code(all_of([*guards, negate(test)]))
                return [f"if ({fails.text}) {self.abandon()}"]
            case For(lane, _, int() as lanes, [Store() | Check() as step], "vectorized"):
                return self.vector(step, lane, lanes, within(ranges, lane, 0, lanes))
            case For(lane, _, int() as lanes, [Transpose() as moved], "vectorized"):
                scalars = self.scalars(within(ranges, lane, 0, lanes))
                return braced("", Vectors(scalars, lane, lanes, self.live_lanes).transpose(moved))
            case For(kind="parallel") if not self.in_threads:
                return self.parallel_loop(stmt, ranges)
            case For():
                return self.serial_loop(stmt, ranges)
        return super().statement(stmt, ranges)

    def abandon(self) -> str:
        """What follows a failed check. A thread cannot return, so it ends its iteration."""
        return f"goto tir_abandoned_{self.exits};" if self.in_threads else "return tir_fault;"

    def is_tile(self, alloc: Alloc, ranges: Ranges) -> bool:
        """Whether this is many accumulators around a long loop, which use nothing from outside but
        arrays and indices.
        """
        own = set(allocated(alloc))
        if self.in_tile or self.has_checks:
            return False
        are_registers = len(own) >= TILE_ACCUMULATORS and own <= self.registers
        if not are_registers and not self.feeds_intrinsics(alloc):
            return False
        if (touched(alloc) - own) & (self.registers | self.variables):
            return False
        loops = [loop for loop in find(alloc, For) if loop.kind != "vectorized"]
        iterations = math.prod(max(interval(loop.extent, ranges)[1], 1) for loop in loops)
        updates = sum(store.reducer is not None for store in find(alloc, Store))
        iterations *= max(updates // len(own), 1)  # those that are unrolled
        return iterations >= TILE_ITERATIONS and all(loop.kind == "serial" for loop in loops)

    def feeds_intrinsics(self, alloc: Alloc) -> bool:
        """Whether it has only small arrays, in which many calls of intrinsics accumulate."""
        shapes = [(one.dtype.bytes, *one.shape) for one in allocated(alloc).values()]
        size = sum(math.prod(interval(extent)[1] for extent in shape) for shape in shapes)
        fits = size <= min(MOST_ON_STACK, STACK_BUDGET - self.stack_bytes)
        return fits and len(list(find(alloc, Raw))) >= TILE_ACCUMULATORS

    def tile(self, alloc: Alloc, ranges: Ranges) -> list[str]:
        """A call of a function that holds the tile.

        Inside a deep nest, GCC gives registers to the outer loops and spills in the hot one.
        """
        own, written = allocated(alloc), stored_to(alloc)
        types = {}  # of the function's parameters, by name
        for load in find(alloc, Load):
            if load.buffer not in own:
                qualifier = "" if load.buffer in written else "const "
                types[load.buffer] = f"{qualifier}{load.dtype}* __restrict"
        indices = [*sorted(variables(alloc) - bound_inside(alloc)), *size_names(alloc)]
        types |= dict.fromkeys(indices, "i64")
        types |= {scalar.name: str(scalar.dtype) for scalar in find(alloc, Scalar)}

        self.in_tile = True
        lines = self.statement(alloc, ranges)
        self.in_tile = False
        name = f"{self.tile_prefix}_{len(self.functions)}"
        declared = ", ".join(f"{c_type} {self.names[one]}" for one, c_type in types.items())
        head = f"__attribute__((noinline)) static void {name}({declared})"
        self.functions.append(braced(head, lines))
        return [f"{name}({', '.join(self.names[one] for one in types)});"]

    def vector(self, step: Store | Check, lane: str, lanes: int, ranges: Ranges) -> list[str]:
        """The guards that are the same in all lanes are tested, and the others are masks."""
        tests: list[Expr] = []
        for at, test in enumerate(step.guards):
            # One that reads an array may do so only if the guards before it hold.
            is_safe = len(tests) == at or is_affine(test) or self.is_variable(test)
            if is_safe and lane not in variables(test) and not has_check(test):
                tests.append(test)
        masked = replace(step, guards=tuple(test for test in step.guards if test not in tests))
        vectors = Vectors(self.scalars(ranges), lane, lanes, self.live_lanes)
        if isinstance(masked, Check):
            lines = vectors.check(masked, self.abandon())
        else:
            lines = vectors.statement(masked)
        return self.guarded(tests, lines, ranges) if tests or len(lines) == 1 else braced("", lines)

    def is_variable(self, test: Expr) -> bool:
        return isinstance(test, Load) and test.buffer in self.variables

    def serial_loop(self, loop: For, ranges: Ranges) -> list[str]:
        before, head = self.head(loop, ranges, can_break=True)
        if self.in_tile and all(inner.kind == "vectorized" for inner in find(loop.body, For)):
            before.append("#pragma GCC unroll 4")  # this is the tile's hot loop
        elif loop.extent in FEW_VECTORS and _is_one_vector(loop.body):
            before.append(f"#pragma GCC unroll {loop.extent}")
        lines = self.body(loop.body, within(ranges, loop.var, loop.start, loop.stop))
        return [*before, *braced(head, self.protected(lines, loop))]

    def parallel_loop(self, outermost: For, ranges: Ranges) -> list[str]:
        loops = _collapsible(outermost)
        tasks = Tasks(loops, self.scalars(ranges))
        for loop in loops:
            ranges = within(ranges, loop.var, loop.start, loop.stop)
        self.in_threads = True
        lines = self.protected(self.body(loops[-1].body, ranges), *loops)
        self.in_threads = False
        if any(find(outermost, Check)):
            lines = [*braced("", lines), f"tir_abandoned_{self.exits}:;"]
            self.exits += 1
        return tasks.region(lines)

    def protected(self, body: list[str], *loops: For) -> list[str]:
        """The body of these loops, which the compiler is kept from vectorizing if it must not."""
        if any(must_stay_scalar(loop, self.local) for loop in loops):
            body = ["tir_stay_scalar();", *body]
        if any(must_stay_inside(loop, self.local) for loop in loops):
            body = ["tir_stay_inside();", *body]
        if must_keep_order(loops[-1], self.local, self.registers | self.variables):
            body = ["tir_keep_order();", *body]
        return body

    def declaration(self, buffer: Buffer) -> str:
        name, dtype, shape = self.names[buffer.name], buffer.dtype, buffer.shape
        if buffer.name in self.registers:
            return f"{self.names.vector(dtype.held_as, int(shape[-1]))} {name} = {{0}};"
        if buffer.name in self.variables:
            return f"{dtype} {name} = 0;"
        count = math.prod(max(extent, 0) if isinstance(extent, int) else 2**64 for extent in shape)
        size = count * dtype.bytes
        if buffer.name not in self.local:  # each version of a nest declares it again
            if size > MOST_ON_STACK or self.stack_bytes + size > STACK_BUDGET:
                return super().declaration(buffer)
            self.stack_bytes += size
            self.local.add(buffer.name)
        return f"{dtype} {name}[{max(count, 1)}] __attribute__((aligned(64)));"


def _collapsible(outermost: For) -> list[For]:
    """The parallel loops directly in one another, as far as their bounds use none of them."""
    loops = [outermost]
    while len(loops[-1].body) == 1:
        inner = loops[-1].body[0]
        if not isinstance(inner, For) or inner.kind != "parallel":
            break
        if variables((inner.start, inner.stop)) & {loop.var for loop in loops}:
            break
        loops.append(inner)
    return loops
