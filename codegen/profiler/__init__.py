"""Counts what a card would do, by running the CUDA source in the emulator."""

from tir.codegen.profiler.records import Launch, Profile
from tir.codegen.profiler.run import profile

__all__ = ["Launch", "Profile", "profile"]
