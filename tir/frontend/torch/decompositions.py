"""Chooses among PyTorch's own decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves

from tir.frontend.torch.lowering import LOWERINGS
from tir.frontend.torch.values import DTYPES

# These decompose into operators that we lack, or into far more work. PyTorch runs them whole.
LEFT_WHOLE = """
    fft_ special_bessel special_i special_erfcx special_ndtri special_zeta special_spherical i0.
    igamma gcd lcm frexp polar complex bucketize item sym_ is_ resize lift cudnn_ miopen_
    native_dropout. _fused_dropout lstm gru rnn_
""".split()
FIXED_NORM = torch.ops.aten._native_batch_norm_legit_no_training.default
BICUBIC = 2  # as a mode of `grid_sample`


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """All but those of operators that have loops of their own, or that draw random numbers."""
    return {
        operator: _for_our_types(operator, function)
        for operator, function in (decomposition_table | {FIXED_NORM: _fixed_norm}).items()
        if isinstance(operator, torch._ops.OpOverload)
        and operator not in LOWERINGS
        and not operator._opname.endswith("_")
        and not any(argument.is_out for argument in operator._schema.arguments)
        and torch.Tag.nondeterministic_seeded not in operator.tags
        and not operator.__name__.startswith(tuple(LEFT_WHOLE))
    }


def _fixed_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[torch.Tensor, ...]:
    """A batch norm that does not train is one factor and one offset for each channel.

    Eager mode folds it in the same way. With frozen weights, the factor is computed only once.
    """
    _, *saved = decomposition_table[FIXED_NORM](x, weight, bias, mean, variance, momentum, epsilon)
    working = torch.promote_types(x.dtype, torch.float32)
    factor = 1 / torch.sqrt(variance.to(working) + epsilon)
    if weight is not None:
        factor = factor * weight.to(working)
    offset = -mean.to(working) * factor
    if bias is not None:
        offset = offset + bias.to(working)
    channels = (-1, *[1] * (x.dim() - 2))
    return (x.to(working) * factor.view(channels) + offset.view(channels)).to(x.dtype), *saved


def _for_our_types(operator: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator on complex or sparse tensors runs in PyTorch anyway, and best in one piece."""

    def decompose(*args: Any, **keywords: Any) -> Any:
        if any(map(_is_foreign, tree_leaves((args, keywords)))):
            return NotImplemented
        if operator is torch.ops.aten.grid_sampler_2d.default and not _suits_sampling(*args):
            return NotImplemented
        return function(*args, **keywords)

    return decompose


def _suits_sampling(x: torch.Tensor, grid: torch.Tensor, mode: int, *_: object) -> bool:
    """On 16-bit floats, eager mode rounds even the coordinates, and so picks other elements.

    The sixteen gathers of bicubic sampling would take most of a minute to compile.
    """
    return x.element_size() >= 4 and mode != BICUBIC


def _is_foreign(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype not in DTYPES or value.layout != torch.strided
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value not in DTYPES)
