"""Runs CUDA source on the CPU. device.h stands in for CUDA, and core.h for the card."""

from tir.codegen.cuda.emulator.runner import EmulatedRunner

__all__ = ["EmulatedRunner"]
