"""One vectorized store as C, in GCC's and Clang's vector extensions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tir.codegen.c.fusing import multiply_add
from tir.codegen.c.scalar_loops import access_tests
from tir.codegen.c.scalars import (
    ATOM,
    LEVEL,
    ON_BOOLEANS,
    POLYNOMIALS,
    UNARY,
    Code,
    Scalars,
    binary,
    call,
    computed_as,
)
from tir.codegen.nodes import Inline, Store
from tir.ir.arith import is_affine, simplify, solve, stride
from tir.ir.dtypes import DType, boolean, f16, f32, f64, i8, i16, i32, i64, index, u8, u16, u64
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
    negate,
    number,
    op,
    rounded,
)
from tir.ir.operators import COMPARISONS, REDUCERS, identity, working_type
from tir.ir.stack import recursive
from tir.ir.traversal import find, variables
from tir.ir.tree import substitute, touched

SUM = LEVEL["+"]
SIGNED = {dtype.bytes: dtype for dtype in (i8, i16, i32, i64)}
FUNCTIONS = {
    f32: (*POLYNOMIALS[f32], "sqrt", "rsqrt"),
    f64: POLYNOMIALS[f64],
}  # all that vector_math.h has


@dataclass(frozen=True)
class Mask:
    """Lanes of 0 or -1, in a vector of signed integers. It is also the vector form of a boolean."""

    code: Code
    count: Code | None = None  # if it is just the lanes before this one


class Vectors:
    """A `Code` here is a vector, and its dtype that of the lanes in C: f32 for a 16-bit float, a
    signed integer for a boolean.
    """

    def __init__(self, scalars: Scalars, lane: str, lanes: int, registers: Collection[str]) -> None:
        self.scalars, self.names, self.lane, self.lanes, self.registers = (
            scalars,
            scalars.names,
            lane,
            lanes,
            registers,
        )
        self.lines: list[str] = []
        self.bound: dict[Code, Code] = {}

    def statement(self, store: Store) -> list[str]:
        """The lines for a store all of whose guards are masks."""
        target, mask = store.target, None
        width = SIGNED[computed_as(target.dtype).bytes]
        for guard in store.guards:
            mask = self._both(mask, guard, width)
        step = stride(target.indices[0], self.lane)
        if step == 0 and store.reducer:
            self._reduce(store, mask)
        elif step == 1:
            value = (
                op(REDUCERS[store.reducer], target, store.value) if store.reducer else store.value
            )
            self._write(target, self._stored(rounded(value), target.dtype, mask), mask)
        else:  # one lane after another, so that updates of one element all count
            value = cast(store.value, target.dtype)
            value = (
                self._term_of_lane(value, mask)
                if store.reducer == "sum"
                else self._of_lane(rounded(value), mask)
            )
            self._each_lane(
                self.scalars.assignment(target, value, store.reducer),
                mask,
                bool(access_tests(target)),
            )
        return self.lines

    def _of_lane(self, expr: Expr, mask: Mask | None) -> Code:
        """One lane of a value that is computed for all at once."""
        return self._lane_of(self._name(self.value(expr, mask)), dtype_of(expr))

    @recursive
    def _term_of_lane(self, term: Expr, mask: Mask | None) -> Expr:
        """One lane of a sum's term.

        A product is left to the lane's own addition, to be fused as it is in scalar code.
        """
        if isinstance(term, Op) and term.name == "neg":
            return op("neg", self._term_of_lane(term.args[0], mask))
        if factors := factors_of(term):
            return op(
                "*", *(self._of_lane(cast(factor, dtype_of(term)), mask) for factor in factors)
            )
        return self._of_lane(term, mask)

    def _type(self, dtype: DType) -> str:
        return self.names.vector(dtype, self.lanes)

    def _call(self, function: str, dtype: DType, *args: Code) -> Code:
        return call(f"{self._type(dtype)}_{function}", dtype, *args)

    def _name(self, code: Code) -> Code:
        """A variable that holds the value."""
        if not code.text.isidentifier() and code not in self.bound:
            self.bound[code] = Code(f"tir_{len(self.lines)}", code.dtype)
            self.lines.append(
                f"const {self._type(code.dtype)} {self.bound[code].text} = {code.text};"
            )
        return self.bound.get(code, code)

    def _as(self, code: Code, dtype: DType) -> Code:
        source = code.dtype
        if (
            source.is_integer
            and source.bytes < 4
            and dtype.bytes > source.bytes * (1 if dtype.is_float else 2)
        ):
            return self._as(
                self._as(code, SIGNED[2 * source.bytes]), dtype
            )  # in one step, GCC converts lane by lane
        return (
            code
            if code.dtype is dtype
            else Code(f"__builtin_convertvector({code.text}, {self._type(dtype)})", dtype)
        )

    def _bits(self, code: Code, dtype: DType) -> Code:
        return Code(f"({self._type(dtype)}){code.within(UNARY)}", dtype, UNARY)

    def _for(self, mask: Mask | Code, dtype: DType) -> Code:
        """A mask with lanes as wide as those of this type."""
        if isinstance(mask, Mask) and mask.count is not None:
            return self._call("below", SIGNED[dtype.bytes], mask.count)
        return self._as(mask.code if isinstance(mask, Mask) else mask, SIGNED[dtype.bytes])

    def _both(self, mask: Mask | None, test: Expr, width: DType) -> Mask:
        """The lanes of `mask` in which a test holds."""
        bound = solve(test, self.lane) if is_affine(test) else None
        if bound and bound[0] and (mask is None or mask.count is not None):
            count = self.scalars.code(
                bound[1]
                if mask is None or mask.count is None
                else Op("minimum", (mask.count, bound[1]), index)
            )
            return Mask(self._call("below", width, count), count)
        own = self.value(test, mask)
        return Mask(
            self._name(
                own if mask is None else binary(self._for(mask, own.dtype), "&", own, own.dtype)
            )
        )

    def _any(self, mask: Mask) -> str:
        return (
            f"{mask.count.within(SUM)} > 0"
            if mask.count is not None
            else self._call("any", mask.code.dtype, mask.code).text
        )

    def _each_lane(self, line: str, mask: Mask | None, chooses: bool = False) -> None:
        """`chooses` says that the line itself has an access that only some lanes make."""
        lane, lanes = self.names[self.lane], self.lanes
        if mask is not None and mask.count is not None and mask.count.text.isdigit():
            lanes, mask = min(int(mask.count.text), lanes), None
        if mask is not None:
            test = (
                f"{mask.code.text}[{lane}]"
                if mask.count is None
                else f"{lane} < {mask.count.within(SUM)}"
            )
            line = f"if ({test}) {line}"
        if mask is not None or chooses:
            line = f"{{ tir_stay_scalar(); {line} }}"
        self.lines.append(f"TIR_UNROLL for (i64 {lane} = 0; {lane} < {lanes}; ++{lane}) {line}")

    def _lane_of(self, vector: Code, dtype: DType) -> Code:
        text = f"{vector.text}[{self.names[self.lane]}]"
        return Code(f"({text} != 0)" if dtype.kind == "b" else text, dtype)

    def _lanewise(self, expr: Expr, mask: Mask | None) -> Code:
        """The general way: a scalar expression, once for each lane."""
        is_boolean, scalar = dtype_of(expr).kind == "b", self.scalars.code(expr)
        result = Code(f"tir_{len(self.lines)}", i32 if is_boolean else computed_as(dtype_of(expr)))
        self.lines.append(f"{self._type(result.dtype)} {result.text} = {{0}};")
        value = f"-{scalar.within(ATOM)}" if is_boolean else scalar.text
        self._each_lane(
            f"{result.text}[{self.names[self.lane]}] = {value};",
            mask,
            chooses=bool(access_tests(expr)),
        )
        return result

    def _address(self, load: Load, mask: Mask | None = None) -> Code:
        first = simplify(substitute(load, {self.lane: 0}))
        if mask is None or mask.count is not None or load.buffer in self.scalars.variables:
            return Code(f"&{self.scalars.element(first)}", index)
        offset = self.scalars.code(first.indices[0]).within(
            UNARY
        )  # it may lie before the array, where C has no pointers
        return Code(
            f"({load.dtype}*)((u64){self.names[load.buffer]} + {offset} * {load.dtype.bytes})",
            index,
        )

    def _read(self, load: Load, mask: Mask | None) -> Code:
        dtype = held_as(load.dtype)
        if load.buffer in self.registers:
            stored = Code(self.names[load.buffer], dtype)
        else:
            stored = self._call(
                "load" if mask is None else "load_if",
                dtype,
                self._address(load, mask),
                *([self._for(mask, dtype)] if mask else []),
            )
        if load.dtype.is_half:
            return self._half("widen", load.dtype, stored)
        return self._compare(stored, "!=", Code("0", dtype)) if load.dtype is boolean else stored

    def _stored(self, value: Expr, dtype: DType, mask: Mask | None) -> Code:
        if dtype.is_half:
            return self._half(
                "narrow",
                dtype,
                self.converted(value, dtype if dtype_of(value).strong is f64 else f32, mask),
            )
        code = self.converted(value, dtype, mask)
        return binary(self._as(code, u8), "&", Code("1", u8), u8) if dtype is boolean else code

    def _write(self, target: Load, value: Code, mask: Mask | None) -> None:
        name, dtype = self.names[target.buffer], value.dtype
        if target.buffer in self.registers:
            value = (
                value
                if mask is None
                else self._call("select", dtype, self._for(mask, dtype), value, Code(name, dtype))
            )
            self.lines.append(f"{name} = {value.text};")
        elif mask is None:
            self.lines.append(f"{self._call('store', dtype, self._address(target), value).text};")
        elif (
            mask.count is not None
            and mask.count.text.isdigit()
            and int(mask.count.text) <= self.lanes
        ):
            self.lines.append(
                f"{self._call('store_first', dtype, self._address(target), value, mask.count).text};"
            )
        else:
            value = self._name(value)
            masked = f"{self._call('store_if', dtype, self._address(target, mask), value, self._for(mask, dtype)).text};"
            if (
                mask.count is not None
            ):  # a masked store is slow on some CPUs even when it stores all lanes or none
                whole = self._call("store", dtype, self._address(target), value).text
                self.lines.append(f"if ({mask.count.within(SUM)} >= {self.lanes}) {whole};")
            self.lines.append(
                masked if mask.count is None else f"else if ({self._any(mask)}) {masked}"
            )

    def _reduce(self, store: Store, mask: Mask | None) -> None:
        assert store.reducer is not None
        dtype, combine = store.target.dtype, REDUCERS[store.reducer]
        total = self.converted(rounded(store.value), dtype, mask)
        if mask is not None:
            neutral = self._as(
                self.value(const(identity(store.reducer, dtype), dtype), None), total.dtype
            )
            total = self._call("select", total.dtype, self._for(mask, total.dtype), total, neutral)
        for level in reversed(range(self.lanes.bit_length() - 1)):
            total = self._name(total)
            swapped = self._call("swap", total.dtype, total, Code(str(1 << level), index))
            total = self._native(
                ON_BOOLEANS.get(combine, combine) if dtype is boolean else combine, [total, swapped]
            )
        first = Code(
            (
                f"({self._name(total).text}[0] != 0)"
                if dtype is boolean
                else f"{self._name(total).text}[0]"
            ),
            dtype,
        )
        self.lines.append(
            (f"if ({self._any(mask)}) " if mask else "")
            + self.scalars.assignment(store.target, first, store.reducer)
        )

    def _half(self, way: str, dtype: DType, code: Code) -> Code:
        self.names.halves(self.lanes)
        return call(f"{dtype}x{self.lanes}_{way}", f32 if way == "widen" else u16, code)

    def _compare(self, left: Code, symbol: str, right: Code) -> Code:
        return self._bits(binary(left, symbol, right, boolean), SIGNED[left.dtype.bytes])

    def _native(self, name: str, args: list[Code]) -> Code:
        dtype = args[0].dtype
        return (
            self._call(name, dtype, *args)
            if name in ("maximum", "minimum")
            else binary(args[0], name, self._as(args[1], dtype), dtype)
        )

    def converted(self, expr: Expr, dtype: DType, mask: Mask | None) -> Code:
        source = dtype_of(expr)
        if self.lane not in variables(expr):
            return self.value(cast(expr, dtype), mask)
        if (source.is_float and dtype.is_integer and dtype.limits[1] >= 2**31) or (
            source.strong is f64 and dtype is f16
        ):
            return self._generic(Op("cast", (expr,), dtype), mask)
        code = self.value(expr, mask)
        if dtype.kind == "b":
            return code if source.kind == "b" else self._compare(code, "!=", Code("0", code.dtype))
        if source.kind == "b":
            code = binary(code, "&", Code("1", code.dtype), code.dtype)
        if source.is_float and dtype.is_integer:
            code, limit = self._name(code), self._call("splat", code.dtype, Code("0x1p31", f32))
            fits = binary(
                self._compare(code, ">=", Code(f"-{limit.text}", code.dtype)),
                "&",
                self._compare(code, "<", limit),
                SIGNED[code.dtype.bytes],
            )
            code = self._as(
                self._call("select", code.dtype, fits, code, Code(f"-{limit.text}", code.dtype)),
                i32,
            )
        code = self._as(code, computed_as(dtype))
        return (
            self._half("widen", dtype, self._half("narrow", dtype, code))
            if dtype.is_half and source is not dtype
            else code
        )

    @recursive
    def value(self, expr: Expr, mask: Mask | None) -> Code:
        """Lanes outside the mask may hold anything, but they read no memory and fail no check."""
        dtype = dtype_of(expr)
        if self.lane not in variables(expr):
            scalar = self.scalars.code(expr)
            if mask is not None and (touched(expr) or _has_check(expr)):
                scalar = Code(f"{self._any(mask)} ? {scalar.within(1)} : 0", dtype, 0)
            return (
                self._call("splat", i32, Code(f"-{scalar.within(ATOM)}", i32))
                if dtype.kind == "b"
                else self._call("splat", computed_as(dtype), scalar)
            )
        match expr:
            case Var():
                return self._call("lanes", i64)
            case Load(_, (place,)) if stride(place, self.lane) == 1 and not touched(place):
                return self._read(expr, mask)
            case Load() | Op("check") | Inline():
                return self._lanewise(expr, mask)
            case Op("cast", (operand,)):
                return self.converted(operand, dtype, mask)
            case Op("rounded", (product,)):
                return call("tir_rounded", dtype, self.value(product, mask))
            case Op("select", (test, then, otherwise)):
                return self._select(test, then, otherwise, dtype, mask)
            case Op("and" | "or" as name, (first, second)):
                left = self.value(first, mask)
                inner = (
                    self._both(mask, first if name == "and" else negate(first), left.dtype)
                    if _shields(first, second)
                    else mask
                )
                return self._native(
                    "&" if name == "and" else "|", [left, self.value(second, inner)]
                )
            case Op("not" | "~", (operand,)):
                code = self.value(operand, mask)
                return Code(f"~{code.within(UNARY)}", code.dtype, UNARY)
            case Op() if is_affine(expr) and (bound := solve(expr, self.lane)):
                below = self._call("below", i32, self.scalars.code(bound[1]))
                return below if bound[0] else Code(f"~{below.text}", i32, UNARY)
        assert isinstance(expr, Op)
        if fused := multiply_add(expr):
            operands = [self.value(operand, mask) for operand in fused.operands]
            return call(
                f"{self.names.fusing(dtype, self.lanes)}_{fused.function}", dtype, *operands
            )
        return self._operator(expr, mask)

    def _select(
        self, test: Expr, then: Expr, otherwise: Expr, dtype: DType, mask: Mask | None
    ) -> Code:
        if self.lane not in variables(test) and is_affine(test) and dtype.kind != "b":
            trial = Vectors(self.scalars, self.lane, self.lanes, self.registers)
            arms = [trial.converted(arm, dtype, mask) for arm in (then, otherwise)]
            if not trial.lines:  # C evaluates just the chosen arm
                return Code(
                    f"{self.scalars.code(test).within(1)} ? {arms[0].within(1)} : {arms[1].text}",
                    arms[0].dtype,
                    0,
                )
        width = SIGNED[computed_as(dtype).bytes]
        masks = [
            self._both(mask, side, width) if _shields(test, arm) else mask
            for side, arm in ((test, then), (negate(test), otherwise))
        ]
        first, second = (
            self.converted(arm, dtype, inner)
            for arm, inner in zip((then, otherwise), masks, strict=True)
        )
        is_masked_load = (
            isinstance(then, Load)
            and then.dtype is dtype
            and first.text.startswith(f"{self._type(first.dtype)}_load_if(")
        )
        if (
            is_masked_load
            and masks[0] is not mask
            and is_const(otherwise)
            and cast(otherwise, dtype) == const(0, dtype)
        ):
            return first  # its other lanes are 0 already
        chosen = (
            masks[0] if masks[0] is not mask and masks[0] is not None else self.value(test, mask)
        )
        return self._call(
            "select",
            first.dtype,
            self._for(chosen, first.dtype),
            first,
            self._as(second, first.dtype),
        )

    def _operator(self, expr: Op, mask: Mask | None) -> Code:
        name, types = expr.name, tuple(map(dtype_of, expr.args))
        working, second = working_type(name, types), expr.args[-1]
        is_shift = (
            name in ("<<", ">>") and is_const(second) and 0 <= number(second) < 8 * working.bytes
        )
        is_square = name == "**" and is_const(second) and number(second) == 2
        if name in COMPARISONS:
            is_native = working.kind != "b" and not (
                working is u64 and any(dtype.kind == "i" for dtype in types)
            )
        else:
            is_native = (
                name in ("+", "-", "*", "/", "&", "|", "^", "neg", "maximum", "minimum")
                or is_shift
                or is_square
            )
            is_native |= name == "abs" and working.kind in "fi"
            is_native |= name in FUNCTIONS.get(computed_as(working), ())
        if not is_native:
            return self._generic(expr, mask)
        args = [self.converted(arg, working, mask) for arg in expr.args]
        dtype = args[0].dtype
        if name in COMPARISONS:
            return self._compare(args[0], name, args[1])
        if name in FUNCTIONS.get(dtype, ()):
            code = call(self.names.function(name, dtype, self.lanes), dtype, args[0])
        elif name == "neg":
            code = Code(f"-{args[0].within(ATOM)}", dtype, UNARY)
        elif name == "abs" and working.is_float:
            signed = SIGNED[dtype.bytes]
            code = self._bits(
                binary(
                    self._bits(args[0], signed),
                    "&",
                    self.value(const(signed.limits[1], signed), None),
                    signed,
                ),
                dtype,
            )
        elif name == "abs" or is_square:
            operand = self._name(args[0])
            code = self._native(
                "*" if is_square else "maximum",
                [operand, operand if is_square else Code(f"-{operand.text}", dtype, UNARY)],
            )
        else:
            code = self._native(ON_BOOLEANS.get(name, name) if working.kind == "b" else name, args)
        if working.weak and working.is_float and name in ("*", "**"):
            return call("tir_rounded", dtype, code)
        return (
            self._half("widen", working, self._half("narrow", working, code))
            if working.is_half
            else code
        )

    def _generic(self, expr: Op, mask: Mask | None) -> Code:
        """An operator that has no vector form, on vector operands.

        No operator traps, so all lanes may run.
        """
        if is_affine(expr):
            return self._lanewise(expr, None)
        args = tuple(arg if is_const(arg) else self._of_lane(arg, mask) for arg in expr.args)
        return self._lanewise(replace(expr, args=args), None)


def held_as(dtype: DType) -> DType:
    return u16 if dtype.is_half else u8 if dtype is boolean else dtype


def _has_check(expr: Expr) -> bool:
    return any(node.name == "check" for node in find(expr, Op))


def _shields(test: Expr, arm: Expr) -> bool:
    """Whether an arm may be evaluated only where a test allows.

    Accesses are proved in bounds without regard to tests on data.
    """
    on_indices = any(
        node.dtype.weak and node.dtype.kind == "b" for node in find(test, Op)
    ) or is_affine(test)
    return _has_check(arm) or (bool(touched(arm)) and on_indices)
