"""Cuts a graph into segments, which become kernels, and the nodes that PyTorch runs between."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from tir.errors import ProgramError
from tir.frontend.torch.lowering import example_of, is_idle, is_view
from tir.frontend.torch.segments import Segment
from tir.frontend.torch.values import extent_of, memory_order


class Step(NamedTuple):
    work: Node | Segment
    is_optional: bool = False  # a view or a size, which exists only if a later step wants it


def partition(graph: Graph, refused: Mapping[Node, str]) -> tuple[list[Step], dict[Node, str]]:
    """The steps, and for each operator that does its arithmetic in PyTorch, the reason.

    `refused` has some such reasons already.
    """
    cutter = _Cutter(refused)
    for node in graph.nodes:
        if not is_idle(node) and node not in cutter.placed:
            cutter.place(node)
    return cutter.steps, cutter.left


def is_update(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


class _Cutter:
    """A segment grows until PyTorch needs one of its values. Other nodes go before it."""

    def __init__(self, refused: Mapping[Node, str]) -> None:
        self.steps: list[Step] = []
        self.placed: set[Node] = set()
        self.left: dict[Node, str] = {}
        self._refused = refused
        self._segment, self._device = Segment(keeps_strides=True), ""
        self._waiting: dict[Node, None] = {}  # optional nodes that need the open segment

    def place(self, node: Node) -> None:
        self.placed.add(node)
        tensors = [x for x in tree_leaves(example_of(node)) if isinstance(x, torch.Tensor)]
        if node.op != "call_function":
            self._run_in_torch(node)
        elif (is_view(node) and self._segment.can_view(node)) or _is_size(node):
            if self._needs_segment(node):
                self._waiting[node] = None
            else:
                self.steps.append(Step(node, is_optional=True))
        elif is_view(node) or not tensors or node.target is operator.getitem:
            self._run_in_torch(node)
        else:
            try:
                self._add(node, tensors)
            except ProgramError as error:
                self.left[node] = str(error)
                self._run_in_torch(node)

    def _add(self, node: Node, tensors: list[torch.Tensor]) -> None:
        if node in self._refused:
            raise ProgramError(self._refused[node])
        if (
            _memory_is_read(node)
            and not is_update(node)
            and not all(map(_fills_its_memory, tensors))
        ):
            raise ProgramError("its result has gaps, which `as_strided` could read")
        if str(tensors[0].device) != self._device:
            self._close()
            self._device = str(tensors[0].device)
        self._segment.add(node)
        for user in node.users:
            if user.target is operator.getitem:
                self._segment.add(user)
                self.placed.add(user)

    def _needs_segment(self, node: Node) -> bool:
        return any(x in self._segment.nodes or x in self._waiting for x in node.all_input_nodes)

    def _run_in_torch(self, node: Node) -> None:
        changes_memory = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        if node.op == "output" or changes_memory or self._needs_segment(node):
            self._close()
        self.steps.append(Step(node))

    def _close(self) -> None:
        if self._segment.nodes:
            self.steps.append(Step(self._segment))
        self.steps += [Step(node, is_optional=True) for node in self._waiting]
        self._segment, self._waiting = Segment(keeps_strides=True), {}


def _is_size(node: Node) -> bool:
    """Whether a program can work out a node's integer from its own sizes."""
    example = example_of(node)
    if not isinstance(example, torch.SymInt):
        return False
    try:
        extent_of(example)
    except ProgramError:
        return False
    return True


def _memory_is_read(node: Node) -> bool:
    """Whether `as_strided` looks at a node's result, or at a view of it."""
    users = [user for user in node.users if user.args and user.args[0] is node]
    return any(
        "as_strided" in str(user.target) or (is_view(user) and _memory_is_read(user))
        for user in users
    )


def _fills_its_memory(example: torch.Tensor) -> bool:
    return memory_order(example) is not None and extent_of(example.storage_offset()) == 0
