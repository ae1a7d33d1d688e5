"""Programs from other notations."""

from tir.frontend.dot import dot_general
from tir.frontend.einsum import einsum
from tir.frontend.jax.tracing import from_jax

__all__ = ["dot_general", "einsum", "from_jax"]
