"""The pieces that all vector code is made of: variables, conversions and masks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tir.codegen.c.code import LEVEL, UNARY, Code, binary, call
from tir.codegen.c.scalars import Scalars
from tir.ir.dtypes import DType, boolean, f32, f64, i8, i16, i32, u8, u16

SUM = LEVEL["+"]


@dataclass(frozen=True)
class Mask:
    """Lanes of 0 or -1, in a vector of signed integers. It is also the vector form of a boolean."""

    code: Code
    count: Code | None = None  # if it is just the lanes before this one

    @property
    def known_count(self) -> int | None:
        if self.count is None or not self.count.text.isdigit():
            return None
        return int(self.count.text)


class Lanes:
    """Collects the lines of one statement for all lanes.

    A `Code` here is a vector, unless it is said to be a lane. Its dtype is that of the lanes in C:
    f32 for a small float, and a signed integer for a boolean.
    """

    def __init__(
        self, scalars: Scalars, lane: str, lanes: int, registers: Mapping[str, int]
    ) -> None:
        """`lane` is the loop's variable.

        `registers` are the buffers that are one vector, each with the number of its lanes in use.
        """
        self.scalars = scalars
        self.names = scalars.names
        self.lane = lane
        self.lanes = lanes
        self.registers = registers
        self.lines: list[str] = []
        self.named: dict[Code, Code] = {}  # the variables that `lines` define, by their values

    # Pieces of code

    def _type(self, dtype: DType) -> str:
        return self.names.vector(dtype, self.lanes)

    def _call(self, function: str, dtype: DType, *args: Code) -> Code:
        """A function of vectors.h."""
        return call(f"{self._type(dtype)}_{function}", dtype, *args)

    def _name(self, code: Code, lanes: int | None = None) -> Code:
        """A variable that holds the value. Part of a vector has its own number of `lanes`."""
        if code.text.isidentifier():
            return code
        if code not in self.named:
            name = f"tir_{len(self.lines)}"
            self.named[code] = Code(name, code.dtype)
            vector = self.names.vector(code.dtype, lanes or self.lanes)
            self.lines.append(f"const {vector} {name} = {code.text};")
        return self.named[code]

    def _as(self, code: Code, dtype: DType) -> Code:
        """Each lane, converted as C would."""
        source = code.dtype
        if source is dtype:
            return code
        step = _step_between(source, dtype)
        if step is not None:
            return self._as(self._as(code, step), dtype)
        is_quartered = source.is_integer and dtype.is_integer and source.bytes == 4 * dtype.bytes
        if is_quartered or _is_doubled(source, dtype):
            self._type(source)
            self._type(dtype)
            macro = "TIR_NARROWING" if is_quartered else "TIR_WIDENING"
            self.names.need(macro, source, dtype, self.lanes)
            return self._call(f"from_{source}", dtype, code)
        return Code(f"__builtin_convertvector({code.text}, {self._type(dtype)})", dtype)

    def _reinterpreted(self, code: Code, dtype: DType) -> Code:
        return Code(f"({self._type(dtype)}){code.within(UNARY)}", dtype, UNARY)

    def _compare(self, left: Code, symbol: str, right: Code) -> Code:
        return self._reinterpreted(binary(left, symbol, right, boolean), left.dtype.signed)

    def _combine(self, name: str, left: Code, right: Code) -> Code:
        """One of the `NATIVE` operators that have two operands."""
        if name in ("maximum", "minimum"):
            return self._call(name, left.dtype, left, right)
        return binary(left, name, self._as(right, left.dtype), left.dtype)

    def _widened(self, bits: Code, dtype: DType) -> Code:
        return call(self.names.small_float("widen", dtype, self.lanes), f32, bits)

    def _narrowed(self, single: Code, dtype: DType) -> Code:
        return call(self.names.small_float("narrow", dtype, self.lanes), dtype.held_as, single)

    def _rounded_to(self, single: Code, dtype: DType) -> Code:
        return self._widened(self._narrowed(single, dtype), dtype)

    # Masks

    def _mask_for(self, mask: Mask, dtype: DType) -> Code:
        """A mask with lanes as wide as those of this type."""
        if mask.count is not None:
            return self._call("below", dtype.signed, mask.count)
        return self._as(mask.code, dtype.signed)

    def _blend(self, mask: Mask, inside: Code, outside: Code) -> Code:
        dtype = inside.dtype
        return self._call("select", dtype, self._mask_for(mask, dtype), inside, outside)

    def _any(self, mask: Mask | None) -> Code | None:
        """The scalar test whether a mask has a lane, or None if it surely has."""
        if mask is None or mask.known_count:
            return None
        if mask.count is None:
            return self._call("any", mask.code.dtype, mask.code)
        return Code(f"{mask.count.within(SUM)} > 0", boolean, LEVEL[">"])

    def _if_any(self, mask: Mask | None, line: str) -> str:
        test = self._any(mask)
        return line if test is None else f"if ({test.text}) {line}"

    # One lane after another

    def _each_lane(
        self, line: str, mask: Mask | None, has_tests: bool = False, is_slow: bool = False
    ) -> None:
        """Runs a scalar statement for each lane of the mask.

        `has_tests` says that the statement has an access which only some lanes make. One that
        `is_slow` is not unrolled, and nor is a tail or arithmetic in 128 bits: that would only make
        work for the compiler.
        """
        is_slow = is_slow or "tir_wide_" in line
        lane, lanes = self.names[self.lane], self.lanes
        if mask is not None and mask.known_count is not None:
            lanes, mask = min(mask.known_count, lanes), None
        stop = str(lanes)
        if mask is not None and mask.count is not None:
            stop, is_slow = f"tir_min({mask.count.text}, {lanes})", True
        elif mask is not None:
            line = f"if ({mask.code.text}[{lane}]) {line}"
        if mask is not None or has_tests:
            line = f"{{ tir_stay_scalar(); {line} }}"
        loop = f"for (i64 {lane} = 0; {lane} < {stop}; ++{lane}) {line}"
        self.lines.append(loop if is_slow else f"TIR_UNROLL {loop}")

    def _lane_of(self, vector: Code, lane: str, dtype: DType) -> Code:
        text = f"{self._name(vector).text}[{lane}]"
        # GCC 12 may vectorize `!= 0` on a mask's lanes back into the mask, and so give -1 for 1.
        return Code(f"({text} & 1)" if dtype.kind == "b" else text, dtype)


def _step_between(source: DType, dtype: DType) -> DType | None:
    """A type to go through, if GCC would convert lane by lane without that."""
    if not source.is_integer:
        return None
    most_in_one_step = source.bytes if dtype.is_float else 2 * source.bytes
    if source.bytes < 4 and dtype.bytes > most_in_one_step:
        return {u8: u16, i8: i16}.get(source, i32)
    return i32 if source.bytes == 8 and dtype.bytes == 1 else None


def _is_doubled(source: DType, dtype: DType) -> bool:
    """Whether this is one of the conversions of TIR_WIDENING."""
    if dtype.is_float:
        return dtype is f64 and source in (f32, i32)
    return source.is_integer and dtype.bytes == 2 * source.bytes
