"""What the CUDA emitter hands to the card's runtime and to the emulator."""

from dataclasses import dataclass

from tir.targets.machines import gpu


@dataclass(frozen=True)
class Module:
    """The host code never reads or writes through the pointers to arrays and scratch memory."""

    device: str  # CUDA C++ that includes tir.cuh
    host: str  # C that includes host.h, and exports the two functions that a Runner calls
    kernels: tuple[str, ...]  # in the order of their numbers in `tir_launch`
    architecture: str  # such as "sm_80" or "sm_90a"


def most_shared_bytes(architecture: str) -> int:
    """For one block."""
    return gpu(architecture).shared_bytes
