"""The record of a machine, which rules and back ends are given."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    """What a schedule and a back end need to know of a CPU or a GPU.

    `tir.codegen.as_target` makes one from its name. To describe another machine, change the
    nearest one with `dataclasses.replace`.
    """

    name: str  # "c" for this machine's CPU; else such as "c:x86-64-v3" or "cuda:sm_80"
    vector_bytes: int  # in a vector register; on a GPU, in a thread's widest load
    vector_registers: int  # on a GPU, the 32-bit registers that a thread may have
    cache_bytes: tuple[int, ...]  # the data caches, from level 1 on
    threads: int  # that a parallel loop runs on; on a GPU, the most in one block
    # Extensions of the instruction set, such as "avx2", "dotprod" or "wgmma".
    instructions: frozenset[str] = field(default=frozenset(), repr=False)
    shared_bytes: int = 0  # the most shared memory in one block of a GPU
    multiprocessors: int = 0  # of a GPU; each runs blocks of its own
    flags: tuple[str, ...] = ()  # select the CPU in GCC and Clang; none means this machine's
    resident_threads: int = 0  # the most that one multiprocessor holds at once
    resident_blocks: int = 0  # likewise
    # A GPU's peak rates, from which a profile's bound on the time follows.
    bytes_per_second: float = field(default=0, repr=False)  # of its memory
    hertz: float = field(default=0, repr=False)
    # The multiply-adds of a multiprocessor in a cycle: of f32, of f64, and of f16 on tensor cores.
    products: tuple[int, int, int] = field(default=(0, 0, 0), repr=False)

    @property
    def is_gpu(self) -> bool:
        return self.name.partition(":")[0] == "cuda"

    @property
    def architecture(self) -> str:
        """The name without its language, such as "sm_80". It is empty for this machine's CPU."""
        return self.name.partition(":")[2]

    def __str__(self) -> str:
        return self.name
