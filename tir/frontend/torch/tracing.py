"""Programs from PyTorch functions and modules."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import keystr, tree_flatten_with_path

from tir.errors import ProgramError
from tir.frontend.operators.programs import name_from
from tir.frontend.torch.decompositions import decompositions
from tir.frontend.torch.lowering import example_of, is_idle, refusal
from tir.frontend.torch.segments import Segment
from tir.ir.program import Program


def program_of(fn: Callable[..., Any], examples: Sequence[Any]) -> Program:
    """See `tir.from_torch`."""
    unwrapped = getattr(fn, "func", fn)  # a `functools.partial` has no name of its own
    name = name_from(getattr(unwrapped, "__name__", type(unwrapped).__name__), "function")
    try:
        exported = _exported(fn, examples)
    except Exception as cause:
        raise ProgramError(f"PyTorch cannot trace {name} on these examples: {cause}") from cause

    segment = Segment(keeps_strides=False)
    inputs = _add_inputs(segment, exported, _argument_names(fn, examples))
    for node in exported.graph.nodes:
        has_tensors = not isinstance(example_of(node), int | float | None)
        if node.op == "call_function" and has_tensors and not is_idle(node):
            try:
                segment.add(node)
            except ProgramError as error:
                raise ProgramError(refusal(node, error)) from None

    results = []
    specs, (nodes,) = exported.graph_signature.output_specs, exported.graph.output_node().args
    for spec, node in zip(specs, nodes, strict=True):
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            segment.update(inputs[str(spec.target)], node)
        elif spec.kind is not OutputKind.USER_OUTPUT:
            raise ProgramError(f"{name} changes {spec.target}; pass that tensor as an argument")
        elif isinstance(node, Node):
            results.append(node)
        elif node is not None:
            raise ProgramError(f"{name} returns {node!r}, but a program gives only tensors")
    names = ["out"] if len(results) == 1 else [f"out_{at}" for at in range(len(results))]
    return segment.finish(name, zip(results, names, strict=True)).program


def _exported(fn: Callable[..., Any], examples: Sequence[Any]) -> ExportedProgram:
    class Wrapper(torch.nn.Module):
        def forward(self, *args: Any) -> Any:
            return fn(*args)

    module = fn if isinstance(fn, torch.nn.Module) else Wrapper()
    # Export takes one tensor in two places for one argument.
    distinct = torch.utils._pytree.tree_map_only(torch.Tensor, _plain_copy, tuple(examples))
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")  # PyTorch warns of its own use of that
        exported = torch.export.export(module, distinct, strict=False)
        opened: ExportedProgram = exported.run_decompositions({**_composite(), **decompositions()})
    return opened


def _plain_copy(example: torch.Tensor) -> torch.Tensor:
    return example.detach().clone(memory_format=torch.contiguous_format)


def _composite() -> dict[Any, Callable[..., Any]]:
    """Export keeps operators such as `linear` whole unless it is told to open them."""
    from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia

    return {operator: _get_decomp_for_cia(operator) for operator in _collect_all_valid_cia_ops()}


def _argument_names(fn: Callable[..., Any], examples: Sequence[Any]) -> list[str]:
    """For each leaf of the examples."""
    called = fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        bound = inspect.signature(called).bind(*examples).arguments
    except (TypeError, ValueError):  # PyTorch's own functions have no signature
        bound = {"arg": examples}
    return [keystr(path) for path, _ in tree_flatten_with_path(dict(bound))[0]]


def _add_inputs(segment: Segment, exported: ExportedProgram, names: list[str]) -> dict[str, Node]:
    """The examples become arguments, and all other tensors constants."""
    nodes, own_names = exported.graph.find_nodes(op="placeholder"), iter(names)
    stored = {**exported.state_dict, **exported.constants}
    for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            segment.add_constant(node, stored[str(spec.target)], str(spec.target))
            continue
        name = next(own_names)
        if isinstance(example_of(node), torch.Tensor):
            try:
                segment.add_input(node, name)
            except ProgramError as error:
                raise ProgramError(f"argument {name_from(name, 'arg')}: {error}") from None
    return {node.name: node for node in nodes}
