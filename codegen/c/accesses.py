"""Loads and stores of vectors whose elements lie in a regular pattern."""

from __future__ import annotations

from tir.codegen.c.code import UNARY, Code, conditional
from tir.codegen.c.lanes import SUM, Lanes, Mask
from tir.codegen.c.scalars import ZERO
from tir.ir.arith import simplify
from tir.ir.dtypes import DType, boolean, index
from tir.ir.expr import Load
from tir.ir.tree import substitute, touched


class Accesses(Lanes):
    def _address(self, load: Load, mask: Mask | None = None) -> Code:
        """That of the first lane's element."""
        first = simplify(substitute(load, {self.lane: 0}))
        if mask is None or (mask.count is not None and not touched(first.indices)):
            return Code(f"&{self.scalars.element(first)}", index)
        return self._any_address(first, mask)

    def _any_address(self, element: Load, mask: Mask | None) -> Code:
        """That of an element which may lie outside its array, where C has no pointers."""
        (place,) = element.indices
        if place == 0 or element.buffer in self.scalars.variables:
            return Code(f"&{self.scalars.element(element)}", index)
        offset = self.scalars.code(place)
        is_needed = self._any(mask) if touched(place) else None
        if is_needed is not None:  # with no lane, the data in the index may not be read either
            offset = conditional(is_needed, offset, ZERO, index)
        array, dtype = self.names[element.buffer], element.dtype
        return Code(f"({dtype}*)((u64){array} + {offset.within(UNARY)} * {dtype.bytes})", index)

    def _read(self, load: Load, mask: Mask | None) -> Code:
        held = load.dtype.held_as
        if load.buffer in self.registers:
            bits = Code(self.names[load.buffer], held)
        else:
            bits = self._load(load, mask)
        return self._loaded(bits, load.dtype)

    def _loaded(self, bits: Code, dtype: DType) -> Code:
        """The value of the bits that a buffer of this type holds."""
        if dtype.is_small_float:
            return self._widened(bits, dtype)
        return self._compare(bits, "!=", ZERO) if dtype is boolean else bits

    def _load(self, load: Load, mask: Mask | None) -> Code:
        """The bits of neighbouring elements, from that of the first lane on."""
        held = load.dtype.held_as
        if mask is None:
            return self._call("load", held, self._address(load))
        return self._call("load_if", held, self._address(load, mask), self._mask_for(mask, held))

    def _write(self, target: Load, bits: Code, mask: Mask | None) -> None:
        def store(function: str, *args: Code) -> str:
            return f"{self._call(function, bits.dtype, self._address(target, mask), *args).text};"

        if target.buffer in self.registers:
            register = Code(self.names[target.buffer], bits.dtype)
            new = bits if mask is None else self._blend(mask, bits, register)
            self.lines.append(f"{register.text} = {new.text};")
        elif mask is None:
            self.lines.append(store("store", bits))
        elif mask.known_count is not None:
            count = Code(str(min(mask.known_count, self.lanes)), index)
            self.lines.append(store("store_first", bits, count))
        elif mask.count is None:
            named = self._name(bits)
            self.lines.append(store("store_if", named, self._mask_for(mask, bits.dtype)))
        else:  # a masked store is slow on some CPUs, even when it stores all lanes or none
            named = self._name(bits)
            masked = store("store_if", named, self._mask_for(mask, bits.dtype))
            is_whole = f"{mask.count.within(SUM)} >= {self.lanes}"
            self.lines.append(f"if ({is_whole}) {store('store', named)}")
            self.lines.append(f"else {self._if_any(mask, masked)}")
