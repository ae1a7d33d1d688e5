"""A part of a traced graph that becomes one program."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tir.errors import ProgramError
from tir.frontend.operators import maps, views
from tir.frontend.operators.graph import Constant, Tensor, in_order
from tir.frontend.operators.plan import Output
from tir.frontend.operators.programs import name_from, program_for
from tir.frontend.torch.lowering import example_of, is_view, lower
from tir.frontend.torch.values import (
    SYMBOLIC,
    check_tensor,
    element_type,
    extent_of,
    least_sizes,
    memory_order,
    shape_of,
)
from tir.ir.dtypes import f64, i64, u8
from tir.ir.expr import Scalar, Size, op
from tir.ir.program import Buffer, Program
from tir.running.arrays import view_of
from tir.text.names import Names


class Port(NamedTuple):
    """A node's value as a parameter of a program."""

    node: str  # its name
    param: Buffer | Scalar
    order: tuple[int, ...] = ()  # the parameter's axes are the tensor's in this order


class Lowered(NamedTuple):
    """A program, whose parameters are the inputs, perhaps `sizes`, and the outputs.

    `sizes` is an empty buffer, whose shape brings the sizes that no input's does. The shape of any
    other parameter may be that of its port with some axes split.
    """

    program: Program
    inputs: list[Port]
    outputs: list[Port]


class Segment:
    """Nodes join it in the order of their graph. Any other node that they read is an input."""

    def __init__(self, keeps_strides: bool) -> None:
        """With `keeps_strides`, a parameter has its tensor's axes in the order of memory."""
        self.nodes: dict[Node, None] = {}  # views are not among them: they are lowered where read
        self._keeps_strides = keeps_strides
        self.least_sizes: dict[str, int] = {}  # of each symbolic size that it meets
        self._values: dict[Node, Any] = {}
        self._inputs: dict[Node, tuple[Port, Tensor]] = {}
        self._updates: dict[Node, Tensor] = {}
        self._names = Names()

    def add(self, node: Node) -> None:
        """Raises ProgramError if the node cannot join."""
        if node.target is torch.ops.aten.copy_.default:
            # AOTAutograd leaves all changes to a graph's arguments for its end, in this form.
            target, source = node.args[:2]
            assert isinstance(target, Node) and isinstance(source, Node)
            self._values[node] = self.update(target, source)
        else:
            self._values[node] = lower(node, self.value)
        self.nodes[node] = None
        self._note_sizes(node)

    def can_view(self, node: Node) -> bool:
        """Whether later nodes can read a view as other indices. If not, it has to be an input."""
        try:
            self._values[node] = lower(node, self.value)
        except ProgramError:
            return False
        self._note_sizes(node)
        return True

    def _note_sizes(self, node: Node) -> None:
        for example in tree_leaves(example_of(node)):
            for size in example.shape if isinstance(example, torch.Tensor) else [example]:
                if isinstance(size, torch.SymInt):
                    self.least_sizes |= least_sizes(size)

    def update(self, target: Node, source: Node) -> Tensor:
        """Gives an argument of the graph a new value. All nodes still read the old one."""
        old, new = self.value(target), self.value(source)
        if target.op != "placeholder" or self._order(example_of(target)) is None:
            raise ProgramError("it writes to a tensor whose elements lie apart")
        if example_of(target).device != example_of(source).device:
            raise ProgramError("it copies between devices")
        new = views.broadcast_to(maps.converted(new, old.dtype), old.shape)
        self._updates[target] = new
        return new

    def add_constant(self, node: Node, tensor: torch.Tensor, name: str) -> None:
        dtype = element_type(tensor.dtype)
        array = view_of(name, tensor.cpu()).array
        self._values[node] = Constant(
            array.shape, dtype, (), array, name=name_from(name, "constant")
        )

    def value(self, node: Node) -> Any:
        if node not in self._values and not (is_view(node) and self.can_view(node)):
            self._values[node] = self._outside_value(node)
        return self._values[node]

    def _outside_value(self, node: Node) -> Any:
        example = example_of(node)
        if isinstance(example, torch.Tensor):
            return self.add_input(node, node.name)
        if isinstance(example, torch.SymInt):
            try:
                extent = extent_of(example)
                self._note_sizes(node)
                return extent
            except ProgramError:
                pass  # it can still be an operand of arithmetic
        if isinstance(example, SYMBOLIC):
            return self.add_input(node, node.name)
        if not isinstance(example, int | float):
            raise ProgramError(f"it reads a {type(example).__name__}")
        return example

    def add_input(self, node: Node, name: str) -> Tensor:
        example, name = example_of(node), self._names.claim(name_from(name, "arg"))
        if isinstance(example, torch.Tensor):
            port = self._port(node, name)
        else:
            port = Port(
                node.name, Scalar(name, f64 if isinstance(example, torch.SymFloat) else i64)
            )
        argument = maps.argument(port.param)
        self._inputs[node] = port, argument
        tensor = self._values[node] = views.transposed(argument, views.inverse_order(port.order))
        return tensor

    def _order(self, example: torch.Tensor) -> tuple[int, ...] | None:
        return memory_order(example) if self._keeps_strides else tuple(range(example.dim()))

    def _port(self, node: Node, name: str) -> Port:
        example = example_of(node)
        check_tensor(example)
        self._note_sizes(node)
        order = self._order(example) or tuple(range(example.dim()))
        shape = shape_of(example.shape[axis] for axis in order)
        return Port(node.name, Buffer(name, element_type(example.dtype), shape), order)

    def finish(self, name: str, results: Iterable[tuple[Node, str]]) -> Lowered:
        """The program that gives these nodes' values, in outputs with these names."""
        ports, outputs = [], []
        for node, own_name in results:
            ports.append(self._port(node, self._names.claim(own_name)))
            outputs.append(_output(ports[-1], self.value(node)))
        outputs += [_output(self._inputs[node][0], new) for node, new in self._updates.items()]

        tensors = set(in_order([output.tensor for output in outputs]))
        inputs = [
            port
            for node, (port, argument) in self._inputs.items()
            if argument in tensors or node in self._updates or not self._keeps_strides
        ]
        params = [port.param for port in inputs]
        given = {extent for one in params if isinstance(one, Buffer) for extent in one.shape}
        if missing := [size for size in map(Size, self.least_sizes) if size not in given]:
            params.append(Buffer(self._names.claim("sizes"), u8, (0, *missing)))
        params += [port.param for port in ports]
        program = program_for(
            name,
            params,
            outputs,
            assumptions=[op(">=", Size(size), least) for size, least in self.least_sizes.items()],
            reshapable=[param.name for param in params] if self._keeps_strides else [],
            rearranges=True,
        )
        return Lowered(program, inputs, ports)

    def description(self) -> str:
        """Segments with equal descriptions give equal programs."""
        lines = []
        for node in self._values:
            is_lowered = node not in self._inputs and (node in self.nodes or is_view(node))
            call = (node.target, node.args, node.kwargs) if is_lowered else node.op
            lines.append(f"{node} {call} {list(map(_described, tree_leaves(example_of(node))))}")
        return "\n".join([*lines, str(self.least_sizes)])


def _described(example: object) -> str:
    if not isinstance(example, torch.Tensor):
        return str(example)
    layout = example.shape, example.stride(), example.storage_offset()
    return f"{example.dtype} {layout} {example.untyped_storage().nbytes()}"


def _output(port: Port, x: Tensor) -> Output:
    assert isinstance(port.param, Buffer)
    return Output(views.transposed(x, port.order), port.param)
