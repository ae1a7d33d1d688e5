"""What a profile holds, and the figures that follow from its counts."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from tir.codegen.profiler.occupancy import occupancy
from tir.targets.target import Target

SECTOR_BYTES = 32
PORT_BYTES = 64  # that a multiprocessor exchanges with the level 2 cache in a cycle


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
    other_passes: int  # of global requests and of atomics, which share the path to shared memory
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


@dataclass(frozen=True, kw_only=True)
class Statement(Counts):
    """A line of the CUDA source."""

    line: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Launch(Counts):
    kernel: str
    target: Target = field(repr=False)
    blocks: int
    threads: int  # in a block
    shared_bytes: int  # of a block
    registers: int  # of a thread
    spill_bytes: int
    statements: tuple[Statement, ...]  # those that count anything

    @property
    def occupancy(self) -> float:
        """The warps that fit on a multiprocessor, over the most that it can have."""
        return occupancy(self.target, self.threads, self.registers, self.shared_bytes)

    def bounds(self, part: Counts | None = None) -> dict[str, float]:
        """The seconds that each unit of the card needs at its peak, for the launch or a part."""
        counts, card = part or self, self.target
        busy = min(self.blocks, card.multiprocessors)
        cycles = busy * card.hertz  # of all those multiprocessors, in a second
        threads = self.blocks * self.threads / busy  # on each; one has a multiply-add in a cycle
        f32, f64, f16 = card.products
        arithmetic = max(
            counts.f32_products / min(f32, threads), counts.f64_products / min(f64, threads)
        )
        bandwidth = min(card.bytes_per_second, PORT_BYTES * cycles)
        return {
            "memory": counts.distinct_sectors * SECTOR_BYTES / bandwidth,
            "load/store": (counts.bank_passes + counts.other_passes) / cycles,
            "arithmetic": arithmetic / cycles,
            "tensor cores": counts.tensor_bytes / (2 * f16) / cycles,
        }

    @property
    def least_seconds(self) -> float:
        """A lower bound on the time, if the caches start empty."""
        return max(self.bounds().values())

    @property
    def limit(self) -> str:
        """The unit that sets the bound."""
        bounds = self.bounds()
        return max(bounds, key=bounds.__getitem__)


class Profile(tuple[Launch, ...]):
    """The launches of a call, in order."""

    __slots__ = ()

    @property
    def least_seconds(self) -> float:
        return sum(launch.least_seconds for launch in self)


def total(parts: Iterable[Counts]) -> dict[str, int]:
    """The sum of each count, by its name."""
    listed = list(parts)
    return {one.name: sum(getattr(part, one.name) for part in listed) for one in fields(Counts)}


def _ratio(part: int, whole: int) -> float:
    """Where nothing is moved, nothing is wasted."""
    return part / whole if whole else 1.0
