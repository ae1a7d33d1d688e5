"""Calls a segment's kernel with PyTorch's tensors."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._prims_common import make_contiguous_strides_for
from torch.fx import Graph, Node

from tir.codegen.runner import CONSTANT_ALIGNMENT, MOST_SHAPES_KEPT, aligned_empty
from tir.errors import OutOfBounds
from tir.frontend.operators.views import inverse_order
from tir.frontend.torch.lowering import example_of
from tir.frontend.torch.segments import Port, Segment
from tir.frontend.torch.table import DIVISOR_FAULT
from tir.frontend.torch.values import TORCH_TYPES, memory_order
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer
from tir.running.arguments import evaluate
from tir.torch.compiling import Compiled, device_of
from tir.torch.partition import is_update

Adapter = Callable[[torch.Tensor], torch.Tensor]  # gives a tensor as a parameter has it


class BadIndex(IndexError, RuntimeError):
    """Eager mode raises one of the two, depending on the operator."""


class _Layout(NamedTuple):
    """What a call needs at some sizes."""

    allocators: list[Callable[[], torch.Tensor]]  # of the outputs
    carriers: list[torch.Tensor]  # the parameter `sizes`, if there is one
    adapters: list[tuple[int, Adapter]]  # by the position among inputs, carriers and outputs


class Launch:
    """It takes the values of the `symbols` as a tuple, and then those of the `inputs`."""

    __name__ = "kernel"

    def __init__(self, compiled: Compiled, segment: Segment, graph: Graph) -> None:
        nodes = {node.name: node for node in graph.nodes}
        self.compiled = compiled
        self.symbols = list(segment.least_sizes)
        self.inputs = [nodes[port.node] for port in compiled.inputs]
        self.outputs = [nodes[port.node] for port in compiled.outputs]
        self.updates: dict[Node, Any] = {x: x.args[0] for x in segment.nodes if is_update(x)}

        self._kernel, self._device = compiled.kernel, device_of(segment)
        self._layout = functools.lru_cache(MOST_SHAPES_KEPT)(self._new_layout)
        examples = {node.name: example_of(node) for node in (*self.inputs, *self.outputs)}
        tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
        self._sparse = {name for name, x in tensors.items() if memory_order(x) is None}
        self._fixed_strides = {
            name: x.stride()
            for name, x in tensors.items()
            if name not in self._sparse and all(isinstance(one, int) for one in x.stride())
        }
        self._positions = {param.name: at for at, param in enumerate(compiled.params)}
        self._sources = [self._positions.get(x.name, 0) for x in compiled.kernel.program.params]
        self._frozen = [self._positions[name] for name in compiled.frozen]
        self._kept: dict[tuple[int, ...], list[torch.Tensor | None]] = {}

    def __call__(self, sizes: tuple[int, ...], *inputs: Any) -> list[torch.Tensor]:
        allocators, carriers, adapters = self._layout(sizes)
        outputs = [allocate() for allocate in allocators]
        args = [*inputs, *carriers, *outputs]
        for at, adapt in adapters:
            args[at] = adapt(args[at])
        try:
            self._kernel(*(self._with_kept(inputs, args) if self._frozen else args))
        except OutOfBounds as error:
            if error.buffer.startswith(DIVISOR_FAULT):
                raise RuntimeError("ZeroDivisionError") from None  # as eager mode says it
            raise BadIndex("index out of range") from None
        return outputs

    def _with_kept(self, inputs: Sequence[Any], args: list[Any]) -> list[Any]:
        """The kernel's arguments, with what has been made of the frozen weights.

        Dynamo runs one graph for all modules of one form, so that is kept for each set of weights,
        until one of them dies.
        """
        key = tuple([id(inputs[at]) for at in self._frozen])
        if key not in self._kept:
            self._kept[key] = self._made_once(args)
            for at in self._frozen:
                weakref.finalize(inputs[at], _forget, weakref.ref(self), key)
        pairs = zip(self._kept[key], self._sources, strict=True)
        return [args[at] if kept is None else kept for kept, at in pairs]

    def _made_once(self, args: Sequence[Any]) -> list[torch.Tensor | None]:
        """For each of the kernel's parameters, a tensor if it is not to come from the call."""
        made: dict[str, torch.Tensor] = {}
        if once := self.compiled.once:
            params = once.program.params
            results = [x for x in params if isinstance(x, Buffer) and x.name not in self._positions]
            made.update(zip((x.name for x in results), _zeros(results, self._device), strict=True))
            once(
                *(made[x.name] if x.name in made else args[self._positions[x.name]] for x in params)
            )
        names = [param.name for param in self._kernel.program.params]
        for name in set(names).intersection(self.compiled.frozen):
            weight = args[self._positions[name]]
            if (
                weight.data_ptr() % weight.element_size()
            ):  # as in a mapped file; a call would copy it
                made[name] = weight.clone()
        return [made.get(name) for name in names]

    def _new_layout(self, values: tuple[int, ...]) -> _Layout:
        sizes = dict(zip(self.symbols, values, strict=True))
        inputs, outputs = self.compiled.inputs, self.compiled.outputs
        params = self.compiled.params
        extra = params[len(inputs) : len(params) - len(outputs)]
        carriers = [
            torch.empty(_shape(one, sizes), dtype=torch.uint8, device=self._device) for one in extra
        ]
        adapters = []
        for at, port in enumerate([*inputs, *[None] * len(extra), *outputs]):
            if port and (adapter := self._adapter(port, _shape(params[at], sizes), sizes)):
                adapters.append((at, adapter))
        return _Layout([self._allocator(port, sizes) for port in outputs], carriers, adapters)

    def _allocator(self, port: Port, sizes: Mapping[str, int]) -> Callable[[], torch.Tensor]:
        """The output gets eager's strides, unless those leave gaps."""
        in_memory, axes = _shape(port.param, sizes), inverse_order(port.order)
        dense = make_contiguous_strides_for(in_memory)
        strides = self._fixed_strides.get(port.node) or [dense[axis] for axis in axes]
        shape, dtype = [in_memory[axis] for axis in axes], TORCH_TYPES[port.param.dtype]
        return functools.partial(
            torch.empty_strided, shape, strides, dtype=dtype, device=self._device
        )

    def _adapter(self, port: Port, shape: list[int], sizes: Mapping[str, int]) -> Adapter | None:
        """`shape` is that of the kernel's parameter."""
        is_in_order = list(port.order) == sorted(port.order)
        if is_in_order and port.node not in self._sparse and shape == _shape(port.param, sizes):
            return None
        return lambda x: x.permute(port.order).contiguous().view(shape)


def _zeros(buffers: Sequence[Buffer], device: torch.device) -> list[torch.Tensor]:
    """They share a block from NumPy, which asks for huge pages: weights come faster from those."""
    shapes = [[int(extent) for extent in stored_shape(buffer)] for buffer in buffers]
    sizes = [math.prod(shape) * one.dtype.bytes for one, shape in zip(buffers, shapes, strict=True)]
    lengths = (size + -size % CONSTANT_ALIGNMENT for size in sizes)
    starts = list(itertools.accumulate(lengths, initial=0))
    block = aligned_empty((starts[-1],), np.dtype(np.uint8), CONSTANT_ALIGNMENT)
    memory = torch.from_numpy(block).to(device).zero_()
    return [
        memory[start : start + size].view(TORCH_TYPES[buffer.dtype]).view(shape)
        for buffer, shape, start, size in zip(buffers, shapes, starts, sizes, strict=False)
    ]


def _shape(param: Any, sizes: Mapping[str, int]) -> list[int]:
    return [evaluate(extent, sizes) for extent in getattr(param, "shape", ())]


def _forget(launch: "weakref.ref[Launch]", key: tuple[int, ...]) -> None:
    if alive := launch():
        alive._kept.pop(key, None)
