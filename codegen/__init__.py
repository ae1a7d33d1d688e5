"""Compiles programs, and tests the kernels."""

from tir.codegen.build import build
from tir.codegen.c.kernel import Kernel
from tir.codegen.harness import validate

__all__ = ["Kernel", "build", "validate"]
