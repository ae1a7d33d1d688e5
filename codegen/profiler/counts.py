"""What the emulator counts, and the ratios that follow."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

SECTOR_BYTES = 32
PASS_BYTES = 128


@dataclass(frozen=True, kw_only=True)
class Counts:
    """A request is one instruction of one warp. A pass moves up to 128 bytes, in one cycle."""

    loaded_bytes: int  # of global memory: the distinct ones of each request, summed
    load_sectors: int  # likewise
    stored_bytes: int
    store_sectors: int
    distinct_sectors: int  # that no earlier request of the launch touched
    shared_requests: int  # loads and stores
    bank_passes: int  # that those take
    fewest_passes: int  # that they would take with no conflicts
    global_atomics: int  # counted for each thread
    shared_atomics: int
    other_passes: int  # of global requests, TMA and atomics, which share the path to shared memory
    f32_products: int  # fused multiply-adds
    f64_products: int
    tensor_bytes: int  # the multiply-adds of tensor cores, each times the bytes of an operand

    @property
    def load_efficiency(self) -> float:
        return _ratio(self.loaded_bytes, self.load_sectors * SECTOR_BYTES)

    @property
    def store_efficiency(self) -> float:
        return _ratio(self.stored_bytes, self.store_sectors * SECTOR_BYTES)

    @property
    def shared_passes(self) -> float:
        """It is 1 if there is no bank conflict."""
        return _ratio(self.bank_passes, self.fewest_passes)

    @property
    def wasted(self) -> float:
        """The share of its sectors and passes that it would not need, were they all full."""
        needed = self.loaded_bytes + self.stored_bytes + self.fewest_passes * PASS_BYTES
        sectors = self.load_sectors + self.store_sectors
        return 1 - _ratio(needed, sectors * SECTOR_BYTES + self.bank_passes * PASS_BYTES)


@dataclass(frozen=True, kw_only=True)
class Statement(Counts):
    """A line of the CUDA source."""

    line: int
    text: str


def total(parts: Iterable[Counts]) -> dict[str, int]:
    """The sum of each count, by its name."""
    listed = list(parts)
    return {one.name: sum(getattr(part, one.name) for part in listed) for one in fields(Counts)}


def _ratio(part: int, whole: int) -> float:
    """Where nothing is moved, nothing is wasted."""
    return part / whole if whole else 1.0
