"""Programs from other notations."""

from tir.frontend.dot import dot_general
from tir.frontend.einstein import einsum
from tir.frontend.jax_import import from_jax

__all__ = ["dot_general", "einsum", "from_jax"]
