"""What the CUDA emitter hands to the card's runtime and to the emulator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Module:
    """`device` is CUDA C++ that includes tir.cuh.

    `host` is C that includes host.h and exports what a C kernel does.

    The host code never reads or writes through the pointers that it is given, scratch memory
    included.
    """

    device: str
    host: str
    kernels: tuple[str, ...]  # in the order of their numbers in `tir_launch`
    architecture: str  # "sm_80" or "sm_90a"


def most_shared_bytes(architecture: str) -> int:
    """For one block."""
    return 1024 * {"sm_80": 163, "sm_87": 163, "sm_90a": 227, "sm_100": 227, "sm_103": 227}.get(
        architecture, 99
    )
