"""A lowered program as a C file."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from tir.codegen.c.entry import Entry
from tir.codegen.c.scalar_loops import must_stay_scalar
from tir.codegen.c.scalars import POLYNOMIALS, Names, computed_as
from tir.codegen.c.statements import braced
from tir.codegen.c.vectors import Vectors, held_as
from tir.codegen.nodes import Alloc, Prefetch, Store, allocated, bound_inside, stored_to
from tir.ir.arith import Ranges, interval, is_affine, product, within
from tir.ir.dtypes import DType
from tir.ir.expr import Load, Op, Scalar
from tir.ir.nodes import Stmt
from tir.ir.program import Buffer, Program
from tir.ir.stmt import For
from tir.ir.traversal import find, size_names, variables
from tir.ir.tree import touched

MOST_ON_STACK, STACK_BUDGET = 4096, 65536  # bytes: one temporary's, and all temporaries'
MANY, LONG = 6, 32  # accumulators and iterations, from which on a tile gets a function of its own


def emit(program: Program, sizes: Collection[str]) -> str:
    return _Emitter(program, sizes).file()


def _polynomials(program: Program) -> set[tuple[str, DType]]:
    vectorized = [loop for loop in find(program.body, For) if loop.kind == "vectorized"]
    used = {(node.name, computed_as(node.dtype)) for node in find(vectorized, Op)}
    return {(name, dtype) for name, dtype in used if name in POLYNOMIALS.get(dtype, ())}


class _Emitter(Entry):
    def __init__(self, program: Program, sizes: Collection[str]) -> None:
        super().__init__(program, sizes, Names())
        self.names.polynomials = _polynomials(program)
        buffers = list(allocated(program.body).values())
        self.registers = {buffer.name for buffer in buffers if buffer.scope == "register"}
        self.variables = {
            buffer.name for buffer in buffers if all(extent == 1 for extent in buffer.shape)
        }
        self.stack: dict[str, int] = {}
        self.local = set(self.registers)  # and those on the stack, as they are declared
        self.in_tile = False

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        match stmt:
            case Prefetch(corner) if corner.buffer not in self.variables:
                return [
                    f"tir_prefetch({self.names[corner.buffer]},"
                    f" {self.scalars(ranges).code(corner.indices[0]).text});"
                ]
            case Alloc() if self.is_tile(stmt, ranges):
                return self.tile(stmt, ranges)
            case For(lane, _, int() as lanes, [Store() as store], "vectorized"):
                return self.vector(store, lane, lanes, within(ranges, lane, 0, lanes))
            case For():
                return self.loop(stmt, ranges)
        return super().statement(stmt, ranges)

    def is_tile(self, first: Alloc, ranges: Ranges) -> bool:
        """Whether this is many accumulators around a long loop, that use nothing but arrays and
        indices from outside.
        """
        own = set(allocated(first))
        loops = [loop for loop in find(first, For) if loop.kind != "vectorized"]
        is_closed = (
            own <= self.registers
            and not (touched(first) - own) & (self.registers | self.variables)
            and not self.has_checks
        )
        is_long = math.prod(
            max(interval(loop.extent, ranges)[1], 1) for loop in loops
        ) >= LONG and all(loop.kind == "serial" for loop in loops)
        return len(own) >= MANY and is_closed and is_long and not self.in_tile

    def tile(self, first: Alloc, ranges: Ranges) -> list[str]:
        """A function of its own.

        Inside a deep nest, GCC gives registers to the outer loops and spills in the hot one.
        """
        own, written = set(allocated(first)), stored_to(first)
        params = {
            load.buffer: f"{'const ' * (load.buffer not in written)}{load.dtype}* __restrict"
            for load in find(first, Load)
            if load.buffer not in own
        }
        params |= dict.fromkeys(
            [*sorted(variables(first) - bound_inside(first)), *size_names(first)], "i64"
        )
        params |= {scalar.name: str(scalar.dtype) for scalar in find(first, Scalar)}
        self.in_tile = True
        lines = self.statement(first, ranges)
        self.in_tile = False
        name, declared = (
            f"tir_tile_{len(self.functions)}",
            ", ".join(f"{of} {self.names[one]}" for one, of in params.items()),
        )
        self.functions.append(
            braced(f"__attribute__((noinline)) static void {name}({declared})", lines)
        )
        return [f"{name}({', '.join(self.names[one] for one in params)});"]

    def vector(self, store: Store, lane: str, lanes: int, ranges: Ranges) -> list[str]:
        tests = [test for test in store.guards if is_affine(test) and lane not in variables(test)]
        masked = replace(store, guards=tuple(test for test in store.guards if test not in tests))
        lines = Vectors(self.scalars(ranges), lane, lanes, self.registers).statement(masked)
        return self.guarded(tests, lines, ranges) if tests or len(lines) == 1 else braced("", lines)

    def loop(self, loop: For, ranges: Ranges) -> list[str]:
        if loop.kind != "parallel" or self.in_threads:
            before, head = self.head(loop, ranges, can_break=True)
            is_hot = self.in_tile and all(
                inner.kind == "vectorized" for inner in find(loop.body, For)
            )
            before += ["#pragma GCC unroll 4"] * is_hot
            lines = self.body(loop.body, within(ranges, loop.var, loop.start, loop.stop))
            return [*before, *braced(head, self.protected(lines, loop))]
        loops = [loop]
        while (
            isinstance(inner := loops[-1].body[0], For)
            and len(loops[-1].body) == 1
            and inner.kind == "parallel"
        ):
            if variables((inner.start, inner.stop)) & {one.var for one in loops}:
                break
            loops.append(inner)
        heads = [self.head(one, ranges, can_break=False) for one in loops]
        count = self.scalars(ranges).code(product(one.extent for one in loops)).text
        for one in loops:
            ranges = within(ranges, one.var, one.start, one.stop)
        self.in_threads = True
        lines = self.protected(self.body(loops[-1].body, ranges), *loops)
        self.in_threads = False
        for _, head in reversed(heads):
            lines = braced(head, lines)
        pragma = (
            f"#pragma omp parallel for{f' collapse({len(loops)})' * (len(loops) > 1)}"
            f" schedule(dynamic, tir_chunk({count}))"
        )
        return [
            *(line for before, _ in heads for line in before),
            pragma + f" if ({count} > 1)" * (not count.isdigit()),
            *lines,
        ]

    def protected(self, body: list[str], *loops: For) -> list[str]:
        """The body of these loops, after what keeps the compiler from vectorizing them if it must
        not.
        """
        if any(must_stay_scalar(loop, self.local) for loop in loops):
            return ["tir_stay_scalar();", *body]
        return body

    def declaration(self, buffer: Buffer) -> str:
        name, dtype, shape = self.names[buffer.name], buffer.dtype, buffer.shape
        if buffer.name in self.registers:
            return f"{self.names.vector(held_as(dtype), int(shape[-1]))} {name} = {{0}};"
        if buffer.name in self.variables:
            return f"{dtype} {name} = 0;"
        count = math.prod(max(extent, 0) if isinstance(extent, int) else 2**64 for extent in shape)
        size = count * dtype.bytes
        if name in self.stack or (
            size <= MOST_ON_STACK and sum(self.stack.values()) + size <= STACK_BUDGET
        ):
            self.stack[name] = size
            self.local.add(buffer.name)
            return f"{dtype} {name}[{max(count, 1)}] __attribute__((aligned(64)));"
        return super().declaration(buffer)
