"""A lowered program as a C file.

It exports `int tir_entry(void* const* arguments, const i64* sizes, char* scratch)`, which returns 0 or the code of a failed
check, and `f64 tir_scratch_bytes(const i64* sizes)`.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from tir.arith import Ranges, interval, is_affine, product, simplify, within
from tir.codegen.c.scalars import LEVEL, UNARY, Names, Scalars
from tir.codegen.c.vectors import Vectors, held_as
from tir.codegen.nodes import Alloc, If, Let, Prefetch, Store, bound_inside
from tir.expr import Expr, Load, Op, Scalar, all_of, op
from tir.stmt import Body, Buffer, For, Program, Stmt
from tir.tree import find, size_names, touched, variables

MOST_ON_STACK, STACK_BUDGET = 4096, 65536  # bytes: one temporary's, and all temporaries'
MANY, LONG = 6, 32  # accumulators and iterations, from which on a tile gets a function of its own


def emit(program: Program, sizes: Collection[str]) -> str:
    return _Emitter(program, sizes).file()


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


class _Emitter:
    def __init__(self, program: Program, sizes: Collection[str]) -> None:
        self.program, self.sizes, self.names = program, sizes, Names()
        self.written = {store.target.buffer for store in find(program.body, Store)}
        self.has_checks = any(node.name == "check" for node in find(program.body, Op))
        buffers = [alloc.buffer for alloc in find(program.body, Alloc)]
        self.registers = {buffer.name for buffer in buffers if buffer.scope == "register"}
        self.variables = {buffer.name for buffer in buffers if all(extent == 1 for extent in buffer.shape)}
        self.stack: dict[str, int] = {}
        self.scratch: dict[bool, dict[str, str]] = {False: {}, True: {}}  # sizes in bytes, by whether each thread has its own
        self.in_threads = self.in_tile = False
        self.functions: list[list[str]] = []
        self.unbounded = {param.name for param in program.params if isinstance(param, Scalar)}

    def file(self) -> str:
        names, params = self.names, self.program.params
        types = [
            str(one.dtype) if isinstance(one, Scalar) else f"{'' if one.name in self.written else 'const '}{one.dtype}*"
            for one in params
        ]
        declared = [f"{of}{' restrict' * of.endswith('*')} {names[one.name]}" for of, one in zip(types, params, strict=True)]
        sizes = [f"i64 {names[size]}" for size in self.sizes]
        body = self.body(self.program.body, {})
        function, (parts, total) = names[f"{self.program.name}_kernel"], self.scratch_parts()
        passed = [f"({of})arguments[{at}]" if of.endswith("*") else f"*({of}*)arguments[{at}]" for at, of in enumerate(types)]
        passed += [*(f"sizes[{at}]" for at in range(len(sizes))), "scratch"]
        body = [*parts, *["int tir_fault = 0;"] * self.has_checks, *body, f"return {'tir_fault' if self.has_checks else 0};"]
        sections = [
            ['#include "tir.h"', *names.support],
            *self.functions,
            _block(f"static int {function}({', '.join([*declared, *sizes, 'char* tir_scratch'])})", body),
            _block(
                "int tir_entry(void* const* arguments, const i64* sizes, char* scratch)",
                [f"return {function}({', '.join(passed)});"],
            ),
            _block(
                "f64 tir_scratch_bytes(const i64* tir_sizes)",
                [*(f"const {size} = tir_sizes[{at}];" for at, size in enumerate(sizes) if parts), *parts, f"return {total};"],
            ),
        ]
        return "\n\n".join("\n".join(section) for section in sections) + "\n"

    def scratch_parts(self) -> tuple[list[str], str]:
        """Declarations of where each temporary starts in the scratch memory, and its whole size. Each thread's own come last."""
        lines, end = [], "0"
        for slot, size in (self.scratch[False] | self.scratch[True]).items():
            lines.append(f"const f64 tir_{slot}_at = {end};")
            end = f"tir_{slot}_at + {size}"
        if not self.scratch[True]:
            return lines, end
        first = f"tir_{next(iter(self.scratch[True]))}_at"
        return [*lines, f"const f64 tir_own = {end} - {first};"], f"{first} + omp_get_max_threads() * tir_own"

    def scalars(self, ranges: Ranges) -> Scalars:
        return Scalars(self.names, ranges, self.variables)

    def body(self, body: Body, ranges: Ranges) -> list[str]:
        """A declaration that has the scope to itself needs no braces."""
        lines: list[str] = []
        for stmt in body:
            own = self.statement(stmt, ranges)
            declares = len(own) > 1 and (isinstance(stmt, Alloc | Let) or (isinstance(stmt, For) and own[0].startswith("const ")))
            lines += _block("", own) if declares and len(body) > 1 else own
        return lines

    def statement(self, stmt: Stmt, ranges: Ranges) -> list[str]:
        scalars = self.scalars(ranges)
        match stmt:
            case Store(target, value, reducer, guards):
                return self.guarded(guards, [scalars.assignment(target, value, reducer)], ranges)
            case Prefetch(corner) if corner.buffer not in self.variables:
                return [f"__builtin_prefetch(&{scalars.element(corner)});"]
            case If(test, then, otherwise):
                lines = _block(f"if ({scalars.code(test).text})", self.body(then, ranges))
                return [*lines[:-1], *_block("} else", self.body(otherwise, ranges))] if otherwise else lines
            case Let(var, value, body):
                self.unbounded.add(var)
                return [
                    f"const i64 {self.names[var]} = {scalars.code(value).text};",
                    *self.body(body, {**ranges, var: interval(value, ranges)}),
                ]
            case Alloc() if self.is_tile(stmt, ranges):
                return self.tile(stmt, ranges)
            case Alloc(buffer, body):
                return [self.declaration(buffer), *self.body(body, ranges)]
            case For(lane, _, int() as lanes, [Store() as store], "vectorized"):
                return self.vector(store, lane, lanes, within(ranges, lane, 0, lanes))
            case For():
                return self.loop(stmt, ranges)
        return [";"]

    def is_tile(self, first: Alloc, ranges: Ranges) -> bool:
        """Whether this is many accumulators around a long loop, that use nothing but arrays and indices from outside."""
        own = {alloc.buffer.name for alloc in find(first, Alloc)}
        loops = [loop for loop in find(first, For) if loop.kind != "vectorized"]
        is_closed = (
            own <= self.registers and not (touched(first) - own) & (self.registers | self.variables) and not self.has_checks
        )
        is_long = any(interval(loop.extent, ranges)[1] >= LONG for loop in loops) and all(loop.kind == "serial" for loop in loops)
        return len(own) >= MANY and is_closed and is_long and not self.in_tile

    def tile(self, first: Alloc, ranges: Ranges) -> list[str]:
        """A function of its own. Inside a deep nest, GCC gives registers to the outer loops and spills in the hot one."""
        own, written = {alloc.buffer.name for alloc in find(first, Alloc)}, {store.target.buffer for store in find(first, Store)}
        params = {
            load.buffer: f"{'const ' * (load.buffer not in written)}{load.dtype}* restrict"
            for load in find(first, Load)
            if load.buffer not in own
        }
        params |= dict.fromkeys([*sorted(variables(first) - bound_inside(first)), *size_names(first)], "i64")
        params |= {scalar.name: str(scalar.dtype) for scalar in find(first, Scalar)}
        self.in_tile = True
        lines = self.statement(first, ranges)
        self.in_tile = False
        name, declared = f"tir_tile_{len(self.functions)}", ", ".join(f"{of} {self.names[one]}" for one, of in params.items())
        self.functions.append(_block(f"__attribute__((noinline)) static void {name}({declared})", lines))
        return [f"{name}({', '.join(self.names[one] for one in params)});"]

    def guarded(self, tests: Collection[Expr], lines: list[str], ranges: Ranges) -> list[str]:
        if not tests:
            return lines
        head = f"if ({self.scalars(ranges).code(all_of(tests)).text})"
        return [f"{head} {lines[0]}"] if len(lines) == 1 and not lines[0].startswith(("if", "TIR")) else _block(head, lines)

    def vector(self, store: Store, lane: str, lanes: int, ranges: Ranges) -> list[str]:
        tests = [test for test in store.guards if is_affine(test) and lane not in variables(test)]
        masked = replace(store, guards=tuple(test for test in store.guards if test not in tests))
        lines = Vectors(self.scalars(ranges), lane, lanes, self.registers).statement(masked)
        return self.guarded(tests, lines, ranges) if tests or len(lines) == 1 else _block("", lines)

    def loop(self, loop: For, ranges: Ranges) -> list[str]:
        if loop.kind != "parallel" or self.in_threads:
            before, head = self.head(loop, ranges, can_break=True)
            is_hot = self.in_tile and all(inner.kind == "vectorized" for inner in find(loop.body, For))
            before += ["#pragma GCC unroll 4"] * is_hot
            return [*before, *_block(head, self.body(loop.body, within(ranges, loop.var, loop.start, loop.stop)))]
        loops = [loop]
        while isinstance(inner := loops[-1].body[0], For) and len(loops[-1].body) == 1 and inner.kind == "parallel":
            if variables((inner.start, inner.stop)) & {one.var for one in loops}:
                break
            loops.append(inner)
        heads = [self.head(one, ranges, can_break=False) for one in loops]
        count = self.scalars(ranges).code(product(one.extent for one in loops)).text
        for one in loops:
            ranges = within(ranges, one.var, one.start, one.stop)
        self.in_threads = True
        lines = self.body(loops[-1].body, ranges)
        self.in_threads = False
        for _, head in reversed(heads):
            lines = _block(head, lines)
        pragma = f"#pragma omp parallel for{f' collapse({len(loops)})' * (len(loops) > 1)} schedule(dynamic, tir_chunk({count}))"
        return [*(line for before, _ in heads for line in before), pragma + f" if ({count} > 1)" * (not count.isdigit()), *lines]

    def head(self, loop: For, ranges: Ranges, can_break: bool) -> tuple[list[str], str]:
        """What must come before a loop, and its `for`."""
        scalars, var = self.scalars(ranges), self.names[loop.var]
        stop, before = scalars.code(loop.stop).within(LEVEL["<<"]), []
        if isinstance(loop.stop, Op):
            before, stop = [f"const i64 tir_{var}_stop = {scalars.code(loop.stop).text};"], f"tir_{var}_stop"
        # After a failed check, a loop whose bounds came from data may have no end in sight.
        on_data = (
            variables((loop.start, loop.stop)) | {one.name for one in find((loop.start, loop.stop), Scalar)}
        ) & self.unbounded
        sound = " && tir_is_sound(&tir_fault)" if can_break and self.has_checks and on_data else ""
        return before, f"for (i64 {var} = {scalars.code(loop.start).text}; {var} < {stop}{sound}; ++{var})"

    def declaration(self, buffer: Buffer) -> str:
        name, dtype, shape = self.names[buffer.name], buffer.dtype, buffer.shape
        if buffer.name in self.registers:
            return f"{self.names.vector(held_as(dtype), int(shape[-1]))} {name} = {{0}};"
        if buffer.name in self.variables:
            return f"{dtype} {name} = 0;"
        count = math.prod(max(extent, 0) if isinstance(extent, int) else 2**64 for extent in shape)
        size = count * dtype.bytes
        if name in self.stack or (size <= MOST_ON_STACK and sum(self.stack.values()) + size <= STACK_BUDGET):
            self.stack[name] = size
            return f"{dtype} {name}[{max(count, 1)}] __attribute__((aligned(64)));"
        extents = [self.scalars({}).code(simplify(op("maximum", extent, 0))).within(UNARY) for extent in shape]
        slot = f"{'own' if self.in_threads else 'shared'}_{name}"
        self.scratch[self.in_threads][slot] = f"tir_lines({' * '.join([f'{dtype.bytes}.0', *extents])})"
        own = " + omp_get_thread_num() * tir_own" * self.in_threads
        return f"{dtype}* restrict {name} = ({dtype}*)(tir_scratch + (i64)(tir_{slot}_at{own}));"
