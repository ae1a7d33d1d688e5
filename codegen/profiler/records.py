"""The records that `profile` returns, and the bound on their time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tir.codegen.profiler.counts import SECTOR_BYTES, Counts, Statement, total
from tir.codegen.profiler.occupancy import occupancy
from tir.codegen.profiler.tables import Row, Table, as_html, as_text, microseconds
from tir.targets.target import Target

PORT_BYTES = 64  # that a multiprocessor exchanges with the level 2 cache in a cycle


@dataclass(frozen=True, kw_only=True, repr=False)
class Launch(Counts):
    kernel: str
    target: Target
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

    def __repr__(self) -> str:
        return as_text(_tables([self]))

    def _repr_html_(self) -> str:
        return as_html(_tables([self]))


class Profile(tuple[Launch, ...]):
    """The launches of a call, in order."""

    __slots__ = ()

    @property
    def least_seconds(self) -> float:
        return sum(launch.least_seconds for launch in self)

    def __repr__(self) -> str:
        return as_text(_tables(self))

    def _repr_html_(self) -> str:
        return as_html(_tables(self))


def _tables(launches: Sequence[Launch]) -> list[Table]:
    """One for each kernel, with all its launches added up."""
    by_kernel = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch)
    return [Table(_heading(own), _rows(own), _bound(own)) for own in by_kernel.values()]


def _heading(launches: Sequence[Launch]) -> str:
    largest = max(launches, key=lambda launch: launch.blocks)
    grid = f"{largest.blocks:,} × {largest.threads} threads"
    if len(launches) > 1:
        grid = f"{len(launches):,} launches of up to {grid}"
    parts = [grid, f"{largest.registers} registers"]
    if largest.spill_bytes:
        parts.append(f"{largest.spill_bytes} bytes spilled")
    if largest.shared_bytes:
        parts.append(f"{largest.shared_bytes:,} bytes shared")
    return f"{largest.kernel}: {', '.join(parts)}, occupancy {largest.occupancy:.0%}"


def _rows(launches: Sequence[Launch]) -> list[Row]:
    by_line: dict[int, list[Statement]] = defaultdict(list)
    seconds: dict[int, float] = defaultdict(float)
    for launch in launches:
        for statement in launch.statements:
            by_line[statement.line].append(statement)
            seconds[statement.line] += max(launch.bounds(statement).values())
    return [
        Row(Statement(line=line, text=own[0].text, **total(own)), seconds[line])
        for line, own in sorted(by_line.items())
    ]


def _bound(launches: Sequence[Launch]) -> str:
    seconds = sum(launch.least_seconds for launch in launches)
    limit = max(launches, key=lambda launch: launch.least_seconds).limit
    return f"at least {microseconds(seconds)} µs on {launches[0].target}, set by {limit}"
