"""What schedules need to know of the CPU."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tir.codegen.c.toolchain import compiler


@dataclass(frozen=True)
class Host:
    vector_bytes: int
    vector_registers: int
    cache_bytes: tuple[int, int, int]  # the data caches, from level 1 on
    threads: int


def host() -> Host:
    """The vector unit is the one that the compiler builds for.

    Caches that the system does not report get common sizes.
    """
    found = compiler()
    width = 64 if found.defines("__AVX512F__") else 32 if found.defines("__AVX__") else 16
    caches = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind, size = (
            folder.with_name(name).read_text().strip() for name in ("level", "type", "size")
        )
        if kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            caches[int(level)] = int(size[:-1]) << 10
    asked = re.match(r"\s*([1-9]\d*)", os.environ.get("OMP_NUM_THREADS", ""))
    allowed = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    registers = 32 if width == 64 or found.defines("__aarch64__") else 16
    return Host(
        width, registers, (caches[1], caches[2], caches[3]), int(asked[1]) if asked else allowed
    )
