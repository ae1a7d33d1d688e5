"""The machines that have a name.

A name covers many chips, so its caches and threads are typical ones. They are fixed, so that a
schedule for it comes out the same wherever it is made.
"""

import re
from typing import NamedTuple

from tir.targets.target import Target

KIB, MIB = 1 << 10, 1 << 20
TYPICAL_THREADS = 8

# A CPU's instructions are named as the compiler's macros name them: __AVX2__ is "avx2", and
# __ARM_FEATURE_DOTPROD is "dotprod".
X86_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4_1", "sse4_2", "popcnt"})
X86_V3 = X86_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
X86_V4 = X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
ARM_V8_2 = frozenset({"neon", "fma", "atomics", "dotprod", "fp16_vector_arithmetic"})
ARM_V8_4_SVE = ARM_V8_2 | {"bf16_vector_arithmetic", "matmul_int8", "sve"}


def vector_unit(instructions: frozenset[str]) -> tuple[int, int]:
    """The bytes in a vector register of a CPU with these instructions, and how many it has."""
    if "avx512f" in instructions:
        return 64, 32
    if "avx" in instructions:
        return 32, 16
    if "neon" in instructions:
        return 16, 32
    return 16, 16


def _cpu(name: str, instructions: frozenset[str], caches: tuple[int, ...], *flags: str) -> Target:
    width, registers = vector_unit(instructions)
    return Target(f"c:{name}", width, registers, caches, TYPICAL_THREADS, instructions, flags=flags)


_CPUS = (
    _cpu("x86-64-v2", X86_V2, (32 * KIB, 256 * KIB, 8 * MIB), "-march=x86-64-v2"),
    _cpu("x86-64-v3", X86_V3, (32 * KIB, 512 * KIB, 16 * MIB), "-march=x86-64-v3"),
    _cpu(
        "x86-64-v4",
        X86_V4,
        (32 * KIB, 1 * MIB, 32 * MIB),
        "-march=x86-64-v4",
        "-mprefer-vector-width=512",
    ),
    _cpu("neoverse-n1", ARM_V8_2, (64 * KIB, 1 * MIB, 32 * MIB), "-mcpu=neoverse-n1"),
    _cpu("neoverse-v1", ARM_V8_4_SVE, (64 * KIB, 1 * MIB, 32 * MIB), "-mcpu=neoverse-v1"),
    # Four cores share 12 MiB at level 2.
    _cpu("apple-m1", ARM_V8_2, (128 * KIB, 3 * MIB, 8 * MIB), "-mcpu=apple-m1"),
)
CPUS = {cpu.name: cpu for cpu in _CPUS}


class _Cards(NamedTuple):
    """An architecture's limits for one multiprocessor, and then the size of its typical card."""

    shared_kib: int  # of which the system keeps 1 KiB for each block
    level_1_kib: int  # the cache, with the shared memory
    resident_threads: int
    resident_blocks: int
    multiprocessors: int
    level_2_mib: int
    gigabytes_per_second: int
    megahertz: int  # when it boosts
    products: tuple[int, int, int]  # as in Target


_GPUS = {
    "sm_80": _Cards(164, 192, 2048, 32, 108, 40, 2039, 1410, (64, 32, 1024)),  # A100
    "sm_86": _Cards(100, 128, 1536, 16, 84, 6, 696, 1740, (128, 2, 512)),  # A40
    "sm_87": _Cards(164, 192, 1536, 16, 16, 4, 205, 1300, (128, 2, 1024)),  # Jetson AGX Orin
    "sm_89": _Cards(100, 128, 1536, 24, 142, 96, 864, 2520, (128, 2, 512)),  # L40S
    "sm_90a": _Cards(228, 256, 2048, 32, 132, 50, 3350, 1980, (128, 64, 2048)),  # H100
    "sm_100": _Cards(228, 256, 2048, 32, 148, 126, 8000, 1965, (128, 64, 4096)),  # B200
    "sm_103": _Cards(228, 256, 2048, 32, 148, 126, 8000, 2032, (128, 2, 4096)),  # B300
    "sm_110": _Cards(228, 256, 1536, 24, 20, 32, 273, 1575, (128, 2, 4096)),  # Jetson Thor
    "sm_120": _Cards(100, 128, 1536, 24, 170, 96, 1792, 2410, (128, 2, 512)),  # RTX 5090
    "sm_121": _Cards(100, 128, 1536, 24, 48, 24, 273, 2500, (128, 2, 512)),  # DGX Spark
}
GPU_NAME = re.compile(r"cuda:sm_(8[06789]|90a|1\d\d)")
AMPERE = frozenset({"mma", "ldmatrix", "cp_async"})
HOPPER = AMPERE | {"tma", "wgmma"}


def gpu(architecture: str) -> Target:
    """The NVIDIA cards of an architecture, such as "sm_80".

    One that is not listed gets the limits of sm_86, which are the lowest.
    """
    cards = _GPUS.get(architecture, _GPUS["sm_86"])
    return Target(
        f"cuda:{architecture}",
        vector_bytes=16,
        vector_registers=255,
        cache_bytes=(cards.level_1_kib * KIB, cards.level_2_mib * MIB),
        threads=1024,
        instructions=HOPPER if architecture == "sm_90a" else AMPERE,
        shared_bytes=(cards.shared_kib - 1) * KIB,
        multiprocessors=cards.multiprocessors,
        resident_threads=cards.resident_threads,
        resident_blocks=cards.resident_blocks,
        bytes_per_second=cards.gigabytes_per_second * 1e9,
        hertz=cards.megahertz * 1e6,
        products=cards.products,
    )
