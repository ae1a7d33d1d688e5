"""Loads and stores of vectors whose elements lie in a regular pattern."""

from dataclasses import replace

from tir.codegen.c.code import UNARY, Code, call, conditional
from tir.codegen.c.lanes import SUM, Mask
from tir.codegen.c.scalars import ZERO
from tir.codegen.c.shuffles import Shuffles
from tir.codegen.nodes import Transpose
from tir.ir.arith import linear, simplify, stride
from tir.ir.dtypes import DType, boolean, index
from tir.ir.expr import Load, Var
from tir.ir.tree import substitute, touched

MOST_STRIDE = 8  # elements; past it, whole loads bring too little that is wanted


class Accesses(Shuffles):
    # Neighbouring elements

    def _address(self, load: Load, mask: Mask | None = None) -> Code:
        """That of the first lane's element."""
        first = simplify(substitute(load, {self.lane: 0}))
        if mask is None or (mask.known_count and not touched(first.indices)):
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
            if mask is not None and (mask.known_count or 0) < self.registers[target.buffer]:
                bits = self._blend(mask, bits, register)
            self.lines.append(f"{register.text} = {bits.text};")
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

    # Elements that are a few apart

    def _is_short(self, step: int | None) -> bool:
        """Whether whole loads and shuffles beat a load for each lane."""
        return step is not None and 0 < abs(step) <= min(MOST_STRIDE, self.lanes // 2)

    def _from(self, load: Load, lane: int, offset: int) -> Load:
        """The neighbouring elements that start at a distance from one lane's."""
        start = substitute(load.indices[0], {self.lane: lane}) + offset
        return replace(load, indices=(simplify(start + Var(self.lane)),))

    def _read_strided(self, load: Load, mask: Mask | None) -> Code:
        """Whole vectors cover the span of the elements. The last overlaps, so as to end with it."""
        lanes, held = self.lanes, load.dtype.held_as
        step = linear(load.indices[0]).terms[Var(self.lane)]
        lowest = 0 if step > 0 else lanes - 1
        offsets = [(lane - lowest) * step for lane in range(lanes)]
        span = max(offsets) + 1
        starts = [min(start, span - lanes) for start in range(0, span, lanes)]
        pieces = []
        for start in starts:
            wanted = None if mask is None else self._spread(mask, offsets, start, held)
            pieces.append(self._load(self._from(load, lowest, start), wanted))
        sources = [(offset // lanes, offset - starts[offset // lanes]) for offset in offsets]
        return self._loaded(self._picked(pieces, sources), load.dtype)

    def _spread(self, mask: Mask, offsets: list[int], start: int, dtype: DType) -> Mask:
        """A mask for the elements from `start` on, given the offset of each lane's element."""
        owners = {offset - start: lane for lane, offset in enumerate(offsets)}
        none = self._call("splat", dtype.signed, ZERO)
        sources = [owners.get(at, self.lanes + at) for at in range(self.lanes)]
        return Mask(self._shuffled(self._mask_for(mask, dtype), none, sources))

    def _write_reversed(self, target: Load, bits: Code, mask: Mask | None) -> None:
        backwards = list(reversed(range(self.lanes)))
        if mask is not None:
            mask = self._spread(mask, backwards, 0, bits.dtype)
        forwards = self._from(target, self.lanes - 1, 0)
        self._write(forwards, self._shuffled(bits, bits, backwards), mask)

    # Several vectors at once

    def transpose(self, moved: Transpose) -> list[str]:
        """The lines that load or store the registers."""
        first, count = moved.elements[0], len(moved.elements)
        registers = [Code(self.names[one.buffer], first.dtype.held_as) for one in moved.registers]
        is_interleaved = stride(first.indices[0], self.lane) == count
        # Picking takes a shuffle for each pair of vectors, which is many if there are many.
        are_many = 4 < count <= self.lanes and count.bit_count() == 1
        are_channels = is_interleaved and not are_many
        if moved.is_store:
            store = self._store_channels if are_channels else self._store_runs
            store(first, registers)
        else:
            load = self._load_channels if are_channels else self._load_runs
            for register, vector in zip(registers, load(first, count), strict=True):
                self.lines.append(f"{register.text} = {vector.text};")
        return self.lines

    def _load_channels(self, first: Load, count: int) -> list[Code]:
        size = count * self.lanes
        starts = range(0, size, self.lanes)
        pieces = [self._load(self._from(first, 0, start), None) for start in starts]
        return [
            self._picked(pieces, [divmod(at, self.lanes) for at in range(channel, size, count)])
            for channel in range(count)
        ]

    def _store_channels(self, first: Load, channels: list[Code]) -> None:
        count = len(channels)
        for start in range(0, count * self.lanes, self.lanes):
            sources = [(at % count, at // count) for at in range(start, start + self.lanes)]
            self._write(self._from(first, 0, start), self._picked(channels, sources), None)

    def _load_runs(self, first: Load, count: int) -> list[Code]:
        """Each lane has a run of `count` elements. Short runs stand side by side in a vector."""
        held = first.dtype.held_as
        load = f"{self.names.vector(held, count)}_load"
        addresses = [self._address(self._from(first, lane, 0)) for lane in range(self.lanes)]
        runs = [self._name(call(load, held, address), count) for address in addresses]
        return self._transposed([self._joined(runs[row::count]) for row in range(count)])

    def _store_runs(self, first: Load, columns: list[Code]) -> None:
        count, rows = len(columns), self._transposed(columns)
        store = f"{self.names.vector(first.dtype.held_as, count)}_store"
        for lane in range(self.lanes):
            run = self._part(rows[lane % count], lane // count * count, count)
            address = self._address(self._from(first, lane, 0))
            self.lines.append(f"{store}({address.text}, {run.text});")
