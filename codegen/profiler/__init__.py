"""Counts what a card would do, by running the CUDA source in the emulator."""

from tir.codegen.profiler.run import profile

__all__ = ["profile"]
