"""Kernels as source files that need nothing of this project."""

from tir.codegen.export.files import Exported, export

__all__ = ["Exported", "export"]
