"""Programs from other notations."""

from collections.abc import Callable
from typing import Any

from tir.errors import ProgramError
from tir.frontend.dot import dot_general
from tir.frontend.einsum import einsum
from tir.frontend.jax.tracing import from_jax
from tir.ir.program import Program

__all__ = ["dot_general", "einsum", "from_jax", "from_torch"]


def from_torch(fn: Callable[..., Any], *example_args: Any) -> Program:
    """The program that computes a PyTorch function or module on tensors of these shapes and types.

    Its arguments are the tensors among the examples, and then those of the result. A module's
    weights become constants. docs/torch.md lists the operators; any other is a ProgramError.
    """
    try:
        from tir.frontend.torch.tracing import program_of
    except ModuleNotFoundError as cause:
        raise ProgramError("from_torch needs PyTorch: pip install '.[torch]'") from cause
    return program_of(fn, example_args)
