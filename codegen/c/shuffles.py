"""Rearrangements of several vectors, as steps that each take lanes from two."""

from collections.abc import Sequence

from tir.codegen.c.code import Code
from tir.codegen.c.lanes import Lanes

BLOCK_BYTES = 16  # x86 moves lanes cheaply inside such a block, or as whole blocks


class Shuffles(Lanes):
    def _shuffled(self, first: Code, second: Code, sources: Sequence[int]) -> Code:
        """In `sources`, the lanes of `second` are counted after those of `first`."""
        return self._rearranged("tir_shuffle", self._name(first), self._name(second), sources)

    def _rearranged(self, macro: str, first: Code, second: Code, sources: Sequence[int]) -> Code:
        vector = self.names.vector(first.dtype, len(sources))
        operands = [vector, first.text, second.text, *map(str, sources)]
        return self._name(Code(f"{macro}({', '.join(operands)})", first.dtype), len(sources))

    def _picked(self, vectors: Sequence[Code], sources: Sequence[tuple[int, int]]) -> Code:
        """For each lane, `sources` has the number of a vector and a lane of that."""
        first, *others = sorted({number for number, _ in sources})
        result = vectors[first]
        kept = [at if number == first else lane for lane, (number, at) in enumerate(sources)]
        for other in others or [first]:
            taken = [
                self.lanes + at if number == other != first else kept[lane]
                for lane, (number, at) in enumerate(sources)
            ]
            result = self._shuffled(result, vectors[other], taken)
            kept = list(range(self.lanes))
        return result

    def _joined(self, parts: Sequence[Code]) -> Code:
        """One vector from a power of two of short ones."""
        length = self.lanes // len(parts)
        while len(parts) > 1:
            length *= 2
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._rearranged("tir_resize", *pair, range(length)) for pair in pairs]
        return parts[0]

    def _part(self, vector: Code, start: int, length: int) -> Code:
        if length == self.lanes:
            return vector
        return self._rearranged("tir_resize", vector, vector, range(start, start + length))

    def _transposed(self, rows: Sequence[Code]) -> list[Code]:
        """Takes n vectors as squares of n by n that stand side by side, and transposes each."""
        vectors = list(rows)
        block = min(len(rows), BLOCK_BYTES // rows[0].dtype.bytes)
        for start in range(0, len(rows), block):
            vectors[start : start + block] = self._blocks_transposed(rows[start : start + block])
        distance = block
        while distance < len(rows):
            for upper in range(len(rows)):
                if not upper & distance:
                    lower = upper + distance
                    exchanged = self._exchanged(vectors[upper], vectors[lower], distance)
                    vectors[upper], vectors[lower] = exchanged
            distance *= 2
        return vectors

    def _blocks_transposed(self, rows: Sequence[Code]) -> Sequence[Code]:
        """Zipping the first half of n rows with the second, log2(n) times, transposes them."""
        block, half = len(rows), len(rows) // 2
        low = [
            lane // block * block + lane % block // 2 + lane % 2 * self.lanes
            for lane in range(self.lanes)
        ]
        high = [source + half for source in low]
        for _ in range(block.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self._shuffled(*pair, sources) for pair in pairs for sources in (low, high)]
        return rows

    def _exchanged(self, upper: Code, lower: Code, length: int) -> tuple[Code, Code]:
        """Swaps the odd runs of this length in one vector with the even runs in the other."""
        evens = [
            lane - length + self.lanes if lane & length else lane for lane in range(self.lanes)
        ]
        odds = [source + length for source in evens]
        return self._shuffled(upper, lower, evens), self._shuffled(upper, lower, odds)
