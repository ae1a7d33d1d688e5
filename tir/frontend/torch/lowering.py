"""Turns the nodes of a traced graph into tensors, one at a time."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tir.errors import ProgramError
from tir.frontend.operators.graph import Tensor, named
from tir.frontend.operators.programs import name_from
from tir.frontend.operators.views import respelled
from tir.frontend.torch import (  # noqa: F401  (they fill the table)
    attention,
    indexing,
    pointwise,
    reductions,
    resampling,
    shapes,
    windows,
)
from tir.frontend.torch.table import LOWERINGS, Call
from tir.frontend.torch.values import check_tensor, element_type, shape_of
from tir.text.language import WORDS

__all__ = [
    "LOWERINGS",
    "example_of",
    "fix_windows",
    "is_idle",
    "is_view",
    "lower",
    "refusal",
    "source_line",
]

UNMARKED_VIEWS = (torch.ops.aten._unsafe_view.default, torch.ops.aten.unsafe_split.Tensor)


def example_of(node: Node) -> Any:
    """What tracing has found of a node's value: tensors without data, or symbolic numbers."""
    return node.meta.get("val")


def is_idle(node: Node) -> bool:
    """Whether a node only asserts what tracing has checked already."""
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def fix_windows(graph: Graph) -> None:
    """Has Dynamo guard the sizes of filters, and strides, paddings and groups, as constants.

    `dynamic=True` makes even those symbolic, and their code would take the C compiler many minutes.
    """
    for node in graph.nodes:
        name = getattr(node.target, "_opname", "")
        if name.startswith(("convolution", "max_pool", "avg_pool")):
            examples = tree_leaves(map_arg(node.args, example_of))
            weights = {"convolution": 1, "convolution_backward": 2}.get(name)
            for size in (*examples, *(examples[weights].shape if weights else ())):
                if isinstance(size, torch.SymInt) and not free_unbacked_symbols(size):
                    int(size)


def refusal(node: Node, reason: object) -> str:
    place = source_line(node)
    return f"{node.target} cannot be compiled: {reason}" + (f"\n  {place}" if place else "")


def is_view(node: Node) -> bool:
    """Whether a node's result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and (
        target.is_view or target in UNMARKED_VIEWS
    )


def source_line(node: Node) -> str:
    """The innermost line of the user's code that led to a node, if PyTorch has recorded one."""
    lines = [line.strip() for line in (node.stack_trace or "").splitlines()]
    places = [line for line in lines if line.startswith("File ")]
    own = [place for place in places if f'"{torch.__path__[0]}' not in place]
    return (own or places or [""])[-1]


def lower(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """A node's tensor, or a list of them. A ProgramError says why it has none."""
    target = node.target
    if target is operator.getitem:
        operands: Any = map_arg(node.args, value_of)
        return operands[0][operands[1]]
    if target not in LOWERINGS:
        is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        raise ProgramError("it draws random numbers" if is_random else "there are no loops for it")
    args = _in_schema_order(node)
    call = Call(target, map_arg(args, example_of), example_of(node))
    tensors = [x for x in tree_leaves((call.examples, call.result)) if isinstance(x, torch.Tensor)]
    for example in tensors:
        check_tensor(example)
    if len({example.device for example in tensors if example.dim()}) > 1:
        raise ProgramError("its tensors are on several devices")

    values = [_plain(arg) for arg in map_arg(args, value_of)]
    _check_sizes(target, values)

    made = LOWERINGS[target](call, *values)
    is_single = isinstance(made, Tensor)
    results = [made] if isinstance(made, Tensor) else list(made)
    examples = [call.result] if is_single else call.result
    stem = name_from(node.target._opname.strip("_"), "value")  # type: ignore[union-attr]
    named(f"{stem}_value" if stem in WORDS and stem != "exp" else stem, filter(None, results))
    results = [_as_traced(x, one) for x, one in zip(results, examples, strict=True)]
    return results[0] if is_single else results


def _in_schema_order(node: Node) -> Sequence[Any]:
    later = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in later)]


def _check_sizes(target: Any, values: Sequence[Any]) -> None:
    """A symbolic number that is no size has become a tensor, and can only be an operand."""
    for declared, value in zip(target._schema.arguments, values, strict=True):
        is_operand = any(word in str(declared.type) for word in ("Tensor", "number"))
        if not is_operand and any(isinstance(one, Tensor) for one in tree_leaves(value)):
            raise ProgramError(f"its {declared.name} depends on data, or may be negative")


def _plain(arg: Any) -> Any:
    return list(arg) if isinstance(arg, list | tuple) else arg


def _as_traced(x: Tensor | None, example: torch.Tensor | None) -> Tensor | None:
    """Later nodes rely on what PyTorch says of the result, so that must be what the loops give."""
    if x is None or example is None:
        return None
    shape = shape_of(example.shape)
    pairs = list(zip(x.shape, shape, strict=False))
    clashes = [a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)]
    if x.dtype is not element_type(example.dtype) or x.rank != len(shape) or any(clashes):
        raise ProgramError(f"its loops give {x.dtype}{list(x.shape)}, unlike PyTorch")
    return x if x.shape == shape else respelled(x, shape)
