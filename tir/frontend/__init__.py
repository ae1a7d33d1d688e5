"""Programs from other notations."""

from tir.frontend.dot import dot_general
from tir.frontend.einstein import einsum

__all__ = ["dot_general", "einsum"]
