"""One vectorized store as C, in GCC's and Clang's vector extensions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from tir.codegen.c.accesses import Accesses
from tir.codegen.c.code import Code, binary, call, conditional, unary
from tir.codegen.c.fusing import multiply_add
from tir.codegen.c.lanes import Mask
from tir.codegen.c.narrowing import fits_i32, narrowed, widened_first
from tir.codegen.c.scalar_loops import access_tests
from tir.codegen.c.scalars import ZERO, as_bits, is_moved, needs_128_bits
from tir.codegen.c.tables import ENTRIES, as_lookup
from tir.codegen.nodes import Check, Inline, Store, has_check
from tir.ir.arith import Linear, is_affine, linear, simplify, solve, stride
from tir.ir.dtypes import DType, boolean, f16, f32, f64, i16, i32, i64, index, u8, u32, u64
from tir.ir.expr import (
    Expr,
    Load,
    Op,
    Var,
    cast,
    const,
    dtype_of,
    factors_of,
    is_const,
    is_square,
    negate,
    number,
    op,
    rounded,
)
from tir.ir.operators import OPERATORS, REDUCERS, identity, truncation_type, working_type
from tir.ir.stack import recursive
from tir.ir.traversal import find, variables
from tir.ir.tree import touched

ONE = Code("1", index)
# The operators that vectors have for all types, in C itself or in vectors.h.
NATIVE = ("+", "-", "*", "/", "&", "|", "^", "neg", "maximum", "minimum")


class Vectors(Accesses):
    """Writes one store for all lanes."""

    def statement(self, store: Store) -> list[str]:
        """The lines for a store all of whose guards are masks."""
        target = store.target
        mask = self._all(store.guards, target.dtype.computed_as.signed)
        step = stride(target.indices[0], self.lane)
        if step == 0 and store.reducer:
            self._reduce(store, store.reducer, mask)
        elif step in (1, -1):
            value = store.value
            if store.reducer:
                value = op(REDUCERS[store.reducer], target, value)
            write = self._write if step == 1 else self._write_reversed
            write(target, self._stored(rounded(value), target.dtype, mask), mask)
        else:
            self._scatter(store, mask)
        return self.lines

    def check(self, check: Check, abandon: str) -> list[str]:
        """The lines for a check, which run the statement `abandon` if it fails in any lane."""
        _, passed = self._checked(check.test, self._all(check.guards, i32))
        return [*self.lines, f"if (!{passed.text}) {abandon}"]

    # Masks

    def _all(self, tests: Iterable[Expr], width: DType) -> Mask | None:
        mask = None
        for test in tests:
            mask = self._both(mask, test, width)
        return mask

    def _both(self, mask: Mask | None, test: Expr, width: DType) -> Mask:
        """The lanes of `mask` in which a test holds."""
        match solve(test, self.lane) if is_affine(test) else None:
            case (True, stop) if mask is None or mask.count is not None:
                if mask is not None and mask.count is not None:
                    stop = Op("minimum", (mask.count, stop), index)
                count = self.scalars.code(stop)
                return Mask(self._call("below", width, count), count)
        holds = self.value(test, mask)
        if mask is not None:
            holds = binary(self._mask_for(mask, holds.dtype), "&", holds, holds.dtype)
        return Mask(self._name(holds))

    # One lane after another

    def _own_lane(self, expr: Expr, mask: Mask | None) -> Code:
        """Inside `_each_lane`, that lane of a value which is computed for all at once."""
        return self._lane_of(self.value(expr, mask), self.names[self.lane], dtype_of(expr))

    @recursive
    def _own_term(self, term: Expr, mask: Mask | None) -> Expr:
        """The same for a sum's term.

        A product is left to the lane's own addition, to be fused as it is in scalar code.
        """
        if isinstance(term, Op) and term.name == "neg":
            return op("neg", self._own_term(term.args[0], mask))
        factors = factors_of(term)
        if factors is None:
            return self._own_lane(term, mask)
        return op("*", *(self._own_lane(cast(one, dtype_of(term)), mask) for one in factors))

    def _lanewise(self, expr: Expr, mask: Mask | None, is_slow: bool = False) -> Code:
        """The general way: a scalar expression, once for each lane."""
        dtype = dtype_of(expr)
        scalar = self.scalars.code(expr)
        if dtype.kind == "b":
            scalar, dtype = unary("-", scalar, i32), i32
        result = Code(f"tir_{len(self.lines)}", dtype.computed_as)
        self.lines.append(f"{self._type(result.dtype)} {result.text} = {{0}};")
        line = f"{result.text}[{self.names[self.lane]}] = {scalar.text};"
        self._each_lane(line, mask, bool(access_tests(expr)), is_slow)
        return result

    def _lanewise_operator(self, expr: Op, mask: Mask | None) -> Code:
        """An operator that has no vector form, on vector operands.

        No operator traps, so all lanes may run.
        """
        if is_affine(expr):
            return self._lanewise(expr, None)
        args = tuple(arg if is_const(arg) else self._own_lane(arg, mask) for arg in expr.args)
        return self._lanewise(replace(expr, args=args), None, _is_slow(expr))

    # Stores

    def _stored(self, value: Expr, dtype: DType, mask: Mask | None) -> Code:
        """A value as the bits that a buffer of this type holds."""
        if dtype is boolean:
            return binary(self._as(self.converted(value, dtype, mask), u8), "&", ONE, u8)
        if not dtype.is_small_float:
            return self.converted(value, dtype, mask)
        if dtype_of(value) is dtype and is_moved(value):
            return self.value(as_bits(value), mask)
        # `converted` knows how to round a double just once.
        via = dtype if dtype_of(value).strong is f64 else f32
        return self._narrowed(self.converted(value, via, mask), dtype)

    def _scatter(self, store: Store, mask: Mask | None) -> None:
        """The lanes store one after another, so that all updates of one element count."""
        target = store.target
        value = cast(store.value, target.dtype)
        if store.reducer is None and target.dtype.is_small_float:  # all lanes are narrowed at once
            target, value = replace(target, dtype=target.dtype.held_as), as_bits(value)
        if store.reducer == "sum":
            own = self._own_term(value, mask)
        else:
            own = self._own_lane(rounded(value), mask)
        line = self.scalars.assignment(target, own, store.reducer)
        self._each_lane(line, mask, bool(access_tests(target)))

    def _reduce(self, store: Store, reducer: str, mask: Mask | None) -> None:
        """All lanes update one element, so a tree combines them first."""
        dtype = store.target.dtype
        combine = REDUCERS[reducer]
        if dtype is boolean:
            combine = OPERATORS[combine].on_booleans or combine
        total = self.converted(rounded(store.value), dtype, mask)
        if mask is not None:
            neutral = self.value(const(identity(reducer, dtype), dtype), None)
            total = self._blend(mask, total, self._as(neutral, total.dtype))
        for level in reversed(range(self.lanes.bit_length() - 1)):
            total = self._name(total)
            swapped = self._shuffled(total, total, [at ^ 1 << level for at in range(self.lanes)])
            total = self._combine(combine, total, swapped)
        update = self.scalars.assignment(store.target, self._lane_of(total, "0", dtype), reducer)
        self.lines.append(self._if_any(mask, update))

    # Indices from data

    def _checked(self, check: Op, mask: Mask | None) -> tuple[Code, Code]:
        """The lanes whose index is in bounds, and the scalar check that all of the mask's are."""
        place, extent, status = check.args
        # As an unsigned number, a negative index is past any extent.
        limit = op("maximum", extent, 0)
        dtype = u64
        if fits_i32(place, self.scalars.ranges):
            dtype, limit = u32, op("minimum", limit, 2**31)
        limits = self.converted(simplify(limit), dtype, None)
        inside = self._name(self._compare(self.converted(place, dtype, mask), "<", limits))
        outside = unary("~", inside, inside.dtype)
        if mask is not None:
            outside = self._combine("&", outside, self._mask_for(mask, inside.dtype))
        failures = self._call("any", inside.dtype, outside)
        return inside, self.scalars.code(Op("check", (failures, 1, status), check.dtype))

    def _gather(self, load: Load, mask: Mask | None) -> Code:
        """Elements at any places.

        A gather is no faster than a load for each lane, unless it saves branches on a mask, or
        taking the lanes out of a computed index.
        """
        (place,) = load.indices
        terms = linear(place).terms
        varying = {atom: factor for atom, factor in terms.items() if self.lane in variables(atom)}
        offset = Linear(varying).expr()
        is_masked = mask is not None and mask.known_count is None
        is_computed = any(not node.dtype.weak for node in find(offset, Op))
        has_instruction = load.dtype.bytes >= 4 and fits_i32(offset, self.scalars.ranges)
        if not has_instruction or not (is_masked or is_computed):
            return self._lanewise(load, mask)
        dtype, offsets = load.dtype, self.converted(offset, i32, mask)
        base = replace(load, indices=(linear(place - offset).expr(),))
        if mask is not None and _is_checked_run(offset, self.lane):
            first = f"(i64){self._name(offsets).text}[0]"
            address = (
                f"({dtype}*)((u64){self._any_address(base, mask).text} + {first} * {dtype.bytes})"
            )
            return self._call("load_if", dtype, Code(address, index), self._mask_for(mask, dtype))
        every_lane = self._call("splat", dtype.signed, self.scalars.code(-1))
        chosen = every_lane if mask is None else self._mask_for(mask, dtype)
        self._type(dtype)
        self.names.need("TIR_GATHER", dtype, self.lanes)
        return self._call("gather", dtype, self._any_address(base, mask), offsets, chosen)

    # Values

    @recursive
    def value(self, expr: Expr, mask: Mask | None) -> Code:
        """Lanes outside the mask may hold anything, but they read no memory and fail no check."""
        dtype = dtype_of(expr)
        if self.lane not in variables(expr):
            return self._splat(expr, mask)
        if self.lanes == ENTRIES and (found := as_lookup(expr, self.lane)):
            table, position = self.value(found.table, None), self.value(found.position, mask)
            return call("tir_look_up", dtype, table, position)
        match expr:
            case Var():
                return self._call("lanes", i64)
            case Load(_, (place,)) if stride(place, self.lane) == 1:
                return self._read(expr, mask)
            case Load(_, (place,)) if self._is_short(stride(place, self.lane)):
                return self._read_strided(expr, mask)
            case Load() if dtype.is_small_float:  # all lanes are widened at once
                return self._widened(self._lanewise(as_bits(expr), mask), dtype)
            case Load():
                return self._gather(expr, mask)
            case Op("check"):
                inside, passed = self._checked(expr, mask)
                if f"{passed.text};" not in self.lines:
                    self.lines.append(f"{passed.text};")
                return inside
            case Inline():
                return self._lanewise(expr, mask)
            case Op("cast", (operand,)):
                return self.converted(operand, dtype, mask)
            case Op("bitcast", (operand,)):
                bits = self._stored(rounded(operand), dtype_of(operand), mask)
                bits = self._reinterpreted(bits, dtype.held_as)
                return self._widened(bits, dtype) if dtype.is_small_float else bits
            case Op("rounded", (product,)):
                return call("tir_rounded", dtype, self.value(product, mask))
            case Op("select", (test, then, otherwise)):
                return self._select(test, then, otherwise, dtype, mask)
            case Op("and" | "or" as name, (first, second)):
                return self._short_circuit(name, first, second, mask)
            case Op("not" | "~", (operand,)):
                code = self.value(operand, mask)
                return unary("~", code, code.dtype)
        assert isinstance(expr, Op)
        solved = solve(expr, self.lane) if is_affine(expr) else None
        if solved is not None:
            is_stop, bound = solved
            below = self._call("below", i32, self.scalars.code(bound))
            return below if is_stop else unary("~", below, i32)
        fused = multiply_add(expr)
        if fused is not None:
            operands = [self.value(operand, mask) for operand in fused.operands]
            return call(self.names.fused(fused.function, dtype, self.lanes), dtype, *operands)
        return self._operator(expr, mask)

    def _splat(self, expr: Expr, mask: Mask | None) -> Code:
        """A value that is the same in all lanes."""
        dtype = dtype_of(expr)
        scalar = self.scalars.code(expr)
        if mask is not None and (
            touched(expr).difference(self.scalars.variables) or has_check(expr)
        ):
            is_needed = self._any(mask)
            if is_needed is not None:
                scalar = conditional(is_needed, scalar, ZERO, dtype)
        if dtype.kind == "b":
            return self._call("splat", i32, unary("-", scalar, i32))
        return self._call("splat", dtype.computed_as, scalar)

    def converted(self, expr: Expr, dtype: DType, mask: Mask | None) -> Code:
        source = dtype_of(expr)
        if self.lane not in variables(expr):
            return self.value(cast(expr, dtype), mask)
        if isinstance(expr, Var) and dtype.computed_as is dtype and dtype.kind != "b":
            return self._call("lanes", dtype)
        other = narrowed(expr, dtype, self.lane, self.scalars.ranges)
        if other is not None or (other := widened_first(expr, dtype)) is not None:
            return self.converted(other, dtype, mask)
        code = self.value(expr, mask)
        if dtype.kind == "b":
            return code if source.kind == "b" else self._compare(code, "!=", ZERO)
        if source.kind == "b":
            code = binary(code, "&", ONE, code.dtype)
        if source.is_float and dtype.is_integer:
            code = self._truncated(code, truncation_type(dtype))
        if source.strong is f64 and dtype is f16:
            code = self._odd(code)
        code = self._as(code, dtype.computed_as)
        needs_rounding = dtype.is_small_float and source is not dtype
        return self._rounded_to(code, dtype) if needs_rounding else code

    def _truncated(self, floats: Code, dtype: DType) -> Code:
        """What `i32_from_float` and its like give in each lane."""
        self._type(floats.dtype)
        self._type(dtype.signed)
        self.names.need("TIR_TRUNCATION", floats.dtype, dtype.signed, self.lanes)
        function = "to_unsigned" if dtype is u64 else "to"
        return call(f"{self._type(floats.dtype)}_{function}_{dtype.signed}", dtype.signed, floats)

    def _odd(self, doubles: Code) -> Code:
        """What `f32_odd` gives in each lane."""
        self._type(f64)
        single = self._type(f32)
        self.names.need("TIR_ODD", self.lanes)
        return call(f"{single}_odd", f32, doubles)

    def _short_circuit(self, name: str, first: Expr, second: Expr, mask: Mask | None) -> Code:
        left = self.value(first, mask)
        if _shields(first, second):
            mask = self._both(mask, first if name == "and" else negate(first), left.dtype)
        return self._combine("&" if name == "and" else "|", left, self.value(second, mask))

    def _select(
        self, test: Expr, then: Expr, otherwise: Expr, dtype: DType, mask: Mask | None
    ) -> Code:
        if self.lane not in variables(test) and is_affine(test) and dtype.kind != "b":
            # Just the chosen arm is evaluated.
            trial = Vectors(self.scalars, self.lane, self.lanes, self.registers)
            first, second = (trial.converted(arm, dtype, mask) for arm in (then, otherwise))
            if not trial.lines:
                return conditional(self.scalars.code(test), first, second, first.dtype)
            if _shields(test, then) and not has_check((then, otherwise)):
                return self._branched(test, then, otherwise, dtype, mask)

        # An arm that only the test keeps in bounds gets a mask of its own.
        width = dtype.computed_as.signed
        then_mask = self._both(mask, test, width) if _shields(test, then) else None
        else_mask = self._both(mask, negate(test), width) if _shields(test, otherwise) else None
        first = self.converted(then, dtype, then_mask or mask)
        second = self.converted(otherwise, dtype, else_mask or mask)

        if then_mask is not None and isinstance(then, Load) and then.dtype is dtype:
            is_masked_load = first.text.startswith(f"{self._type(first.dtype)}_load_if(")
            is_zero = is_const(otherwise) and cast(otherwise, dtype) == const(0, dtype)
            if is_masked_load and is_zero:
                return first  # its other lanes are 0 already
        chosen = then_mask or Mask(self.value(test, mask))
        return self._blend(chosen, first, self._as(second, first.dtype))

    def _branched(
        self, test: Expr, then: Expr, otherwise: Expr, dtype: DType, mask: Mask | None
    ) -> Code:
        """A choice that all lanes make alike, as an `if`. Its loads then need no mask."""
        result = Code(f"tir_{len(self.lines)}", dtype.computed_as)
        self.lines.append(f"{self._type(result.dtype)} {result.text};")
        for head, arm in (f"if ({self.scalars.code(test).text}) {{", then), ("} else {", otherwise):
            self.lines.append(head)
            first, outside = len(self.lines), dict(self.named)
            value = self.converted(arm, dtype, mask)
            self.lines.append(f"{result.text} = {value.text};")
            self.lines[first:] = [f"  {line}" for line in self.lines[first:]]
            self.named = outside
        self.lines.append("}")
        return result

    def _operator(self, expr: Op, mask: Mask | None) -> Code:
        row = OPERATORS[expr.name]
        working = working_type(row.name, tuple(map(dtype_of, expr.args)))
        if working is index and row.family == "comparison":
            if all(fits_i32(arg, self.scalars.ranges) for arg in expr.args):
                working = i32
        if not _has_vector_form(expr, working):
            return self._lanewise_operator(expr, mask)
        args = [self.converted(arg, working, mask) for arg in expr.args]
        if row.family == "comparison":
            return self._compare(args[0], row.name, args[1])
        if working.kind == "b":
            return self._combine(row.on_booleans or row.name, *args)
        code = self._arithmetic(expr, args)
        if working.weak and working.is_float and row.name in ("*", "**"):  # Python fuses nothing
            return call("tir_rounded", code.dtype, code)
        needs_rounding = working.is_small_float and not row.never_rounds
        return self._rounded_to(code, working) if needs_rounding else code

    def _arithmetic(self, expr: Op, args: list[Code]) -> Code:
        name, dtype = expr.name, args[0].dtype
        if name in ("*", "<<", ">>") and dtype.bytes == 1 and self.lanes < 16:
            # GCC would take so short a vector of bytes apart.
            return self._as(self._combine(name, self._as(args[0], i16), args[1]), dtype)
        if name in ("//", "%"):
            self._type(dtype.unsigned)
            self.names.need("TIR_DIVISION", dtype, dtype.unsigned, self.lanes)
            divisor = self.scalars.converted(expr.args[1], dtype)
            return self._call("div" if name == "//" else "mod", dtype, args[0], divisor)
        if dtype in OPERATORS[name].vectors:
            return call(self.names.function(name, dtype, self.lanes), dtype, *args)
        if name == "neg":
            return unary("-", args[0], dtype)
        if name == "abs" and dtype.is_float:
            bits = self._reinterpreted(args[0], dtype.signed)
            all_but_sign = self.value(const(dtype.signed.limits[1], dtype.signed), None)
            return self._reinterpreted(self._combine("&", bits, all_but_sign), dtype)
        if name == "abs":
            operand = self._name(args[0])
            return self._combine("maximum", operand, unary("-", operand, dtype))
        if name in ("maximum", "minimum") and dtype.is_float and is_const(expr.args[1]):
            return self._limited(name, args[0], args[1], number(cast(expr.args[1], expr.dtype)))
        if is_square(expr):
            operand = self._name(args[0])
            return self._combine("*", operand, operand)
        return self._combine(name, *args)

    def _limited(self, name: str, values: Code, limits: Code, limit: float) -> Code:
        """With the constant first, x86 needs no test for NaN.

        A tie then gives the other operand, which shows only in the sign of a zero.
        """
        swapped = self._combine(name, limits, values)
        if limit != 0:
            return swapped
        if name == "maximum" and math.copysign(1, limit) > 0:
            return self._combine("+", swapped, limits)  # makes 0 of -0
        return self._combine(name, values, limits)


def _has_vector_form(expr: Op, working: DType) -> bool:
    row = OPERATORS[expr.name]
    if row.family == "comparison":
        return working.kind != "b" and not needs_128_bits(expr)
    match row.name, expr.args:
        case "<<" | ">>", (_, by):  # C leaves a shift by the width or more undefined
            return is_const(by) and 0 <= number(by) < 8 * working.bytes
        case "//" | "%", (_, divisor):
            # No machine multiplies vectors of 64 bits high, so an index is best left in scalars.
            is_shift = isinstance(divisor, int) and divisor.bit_count() == 1
            return working.is_integer and is_const(divisor) and (is_shift or not is_affine(expr))
        case "abs", _:
            return working.kind in "fi"
    return row.name in NATIVE or is_square(expr) or working.computed_as in row.vectors


def _is_slow(expr: Op) -> bool:
    """Whether an operator is a call or a division, which takes far longer than a loop's step."""
    if expr.name in ("//", "%", "**"):
        return expr.dtype.is_float or not is_const(expr.args[1])
    return OPERATORS[expr.name].family == "math"


def _shields(test: Expr, arm: Expr) -> bool:
    """Whether an arm may be evaluated only where a test allows.

    Accesses are proved in bounds without regard to tests on data.
    """
    compares_indices = any(node.dtype.weak and node.dtype.kind == "b" for node in find(test, Op))
    is_on_indices = compares_indices or is_affine(test)
    return has_check(arm) or (bool(touched(arm)) and is_on_indices)


def _is_checked_run(offset: Expr, lane: str) -> bool:
    """Whether it is one whole index, which is so checked not to be negative, and counts up."""
    return isinstance(offset, Op) and offset.name == "cast" and _counts_up(offset, lane)


def _counts_up(offset: Expr, lane: str) -> bool:
    """Whether each lane is one more than the last, as in `c - weight[i]`, unless it wraps.

    A signed number that wraps upwards is negative, so its check takes that lane out of the mask.
    """
    if dtype_of(offset) not in (index, i32, i64):
        return False
    match offset:
        case Op("cast", (operand,)):
            return _counts_up(operand, lane)
        case Op("+" | "-", (moving, fixed)) if lane not in variables(fixed):
            return _counts_up(moving, lane)
        case Op("+", (fixed, moving)) if lane not in variables(fixed):
            return _counts_up(moving, lane)
    return dtype_of(offset) is index and stride(offset, lane) == 1
