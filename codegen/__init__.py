"""Compiles programs, and tests the kernels."""

from tir.codegen.build import build
from tir.codegen.harness import validate
from tir.codegen.kernel import Kernel
from tir.codegen.profiler import profile
from tir.codegen.targets import as_target
from tir.targets.target import Target

__all__ = ["Kernel", "Target", "as_target", "build", "profile", "validate"]
