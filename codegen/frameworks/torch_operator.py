"""Registers a kernel with `torch.library`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tir.codegen.frameworks.function import Function, Param, unpacked
from tir.codegen.runner import MOST_SHAPES_KEPT
from tir.errors import CallError
from tir.ir.program import Buffer

_OPERATORS: dict[str, Any] = {}  # by name; PyTorch keeps each for the rest of the process anyway


def operator_for(function: Function, backward: Function | None) -> Any:
    stem = function.name if function.name.isascii() else "kernel"
    name = f"{stem}_{function.digest}" + (f"_{backward.digest}" if backward else "")
    if name not in _OPERATORS:
        if backward:
            function.check_backward(backward)
        _OPERATORS[name] = _registered(name, function, backward)
    return _OPERATORS[name]


def _registered(name: str, function: Function, backward: Function | None) -> Any:
    if not any(isinstance(param, Buffer) for param in function.inputs):
        raise CallError(f"{function.name} has no array among its inputs, which an operator needs")
    caller = _Caller(function)
    operator = torch.library.custom_op(
        f"tir::{name}",
        caller.run,
        mutates_args=[f"arg{function.inputs.index(param)}" for param in function.updated],
        schema=_schema(function),
    )
    operator.register_fake(caller.trace)
    if not function.updated:
        operator.register_vmap(functools.partial(_mapped, operator, caller))
    if backward:
        gradient = _Gradient(function, operator_for(backward, None))
        operator.register_autograd(gradient.backward, setup_context=gradient.save)
    return getattr(torch.ops.tir, name).default


def _schema(function: Function) -> str:
    """A program's own names may be words of the schema's language."""

    def declared(at: int, param: Param) -> str:
        if isinstance(param, Buffer):
            return f"Tensor(a{at}!)" if param in function.updated else "Tensor"
        return {"f": "float", "b": "bool"}.get(param.dtype.kind, "SymInt")

    inputs = (f"{declared(at, param)} arg{at}" for at, param in enumerate(function.inputs))
    results = ", ".join("Tensor" for _ in function.outputs)
    return f"({', '.join(inputs)}) -> ({results})"


def _packed(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


class _Caller:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._first = next(at for at, one in enumerate(function.inputs) if isinstance(one, Buffer))
        self._known: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}  # by the inputs' shapes

    def run(self, *inputs: Any) -> Any:
        key = tuple(getattr(one, "shape", None) for one in inputs)
        shapes = self._known.get(key)
        if shapes is None:
            if len(self._known) >= MOST_SHAPES_KEPT:
                self._known.clear()
            shapes = self._known[key] = self._shapes(inputs)
        outputs = self._allocated(inputs, shapes)
        with torch.no_grad():
            self._function.call(*self._function.in_order(inputs, outputs))
        return _packed(outputs)

    def trace(self, *inputs: Any) -> Any:
        return _packed(self._allocated(inputs, self._shapes(inputs)))

    def _shapes(self, inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        sizes, extremes = self._function.sizes(inputs), (torch.sym_min, torch.sym_max)
        return [self._function.shape(param, sizes, extremes) for param in self._function.outputs]

    def _allocated(self, inputs: Sequence[Any], shapes: Sequence[Any]) -> list[torch.Tensor]:
        like, outputs = inputs[self._first], []
        for param, shape in zip(self._function.outputs, shapes, strict=True):
            is_all_written = self._function.signature.pure_outputs[param.name]
            allocate = like.new_empty if is_all_written else like.new_zeros
            outputs.append(allocate(shape, dtype=getattr(torch, param.dtype.numpy_name)))
        return outputs


def _mapped(operator: Any, caller: _Caller, info: Any, axes: Sequence[Any], *inputs: Any) -> Any:
    """Under `torch.vmap`, the kernel runs once for each element of the batch."""
    pairs = list(zip(inputs, axes, strict=True))
    if info.batch_size:
        batch = range(info.batch_size)
        calls = ([x if axis is None else x.select(axis, at) for x, axis in pairs] for at in batch)
        results = zip(*(unpacked(operator(*call)) for call in calls), strict=True)
        outputs = list(map(torch.stack, results))
    else:
        patterns = unpacked(
            caller.trace(*(x if at is None else x.sum(at, dtype=x.dtype) for x, at in pairs))
        )
        outputs = [pattern.new_empty(0, *pattern.shape) for pattern in patterns]
    return _packed(outputs), _packed([0] * len(outputs))


class _Gradient:
    def __init__(self, function: Function, operator: Any) -> None:
        self._function, self._operator = function, operator

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in inputs]

    def backward(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        saved = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        inputs = [number if tensor is None else tensor for tensor, number in saved]
        return self._function.input_gradients(self._operator, inputs, gradients)
