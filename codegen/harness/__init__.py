"""The test harness for kernels."""

from tir.codegen.harness.validate import validate

__all__ = ["validate"]
