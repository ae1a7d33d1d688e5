"""Checks a call's arguments against a program, and solves its sizes.

The interpreter and kernels share it.
"""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tir.analysis.facts import context
from tir.analysis.initial_values import needs_initial_value
from tir.errors import CallError, unknown, warn
from tir.ir.arith import linear, simplify
from tir.ir.dtypes import from_numpy
from tir.ir.expr import Expr, Scalar, Size, const, number, to_numpy
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.ir.traversal import rewrite, size_names
from tir.ir.tree import written
from tir.running.arrays import (
    Array,
    first_overlap,
    library_among,
    overlaps_itself,
    to_library,
    view_of,
)

__all__ = ["Array", "Signature", "evaluate"]

Shapes = Mapping[str, tuple[int, ...]]  # of arguments, by name


def evaluate(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """The value of an expression of sizes, or what is left of it if some are missing."""
    return number(rewrite(expr, lambda size: sizes.get(size.name), Size))


class _InferredSize(NamedTuple):
    value: int
    argument: str  # whose shape gave it


class Signature:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes = size_names(program.params)
        buffers = [param for param in program.params if isinstance(param, Buffer)]
        self.shapes = {buffer.name: stored_shape(buffer) for buffer in buffers}
        self.written = written(program.body) & set(self.shapes)

    @functools.cached_property
    def pure_outputs(self) -> dict[str, bool]:
        """The outputs whose old values are never read, and whether all of each is written."""
        found = {}
        for name in self.written:
            is_read, may_be_left = needs_initial_value(self.program, name)
            if not is_read:
                may_have_holes = self.program.buffers[name].layout is not None
                found[name] = not may_be_left and not may_have_holes
        return found

    # A call

    def bind(
        self, args: Sequence[Any], given_sizes: Mapping[str, Any]
    ) -> tuple[list[Array], dict[str, int]]:
        """An array for each parameter, and the sizes.

        An argument's array lies over the caller's memory. An output that was left out is new.
        """
        self._check_count(args, given_sizes)
        params = self.program.params
        arrays, buffers = [], {}
        for param, arg in zip(params, args, strict=False):
            if isinstance(param, Scalar):
                arrays.append(_scalar(param, arg))
            else:
                buffers[param.name] = self._array(param, arg)
                arrays.append(buffers[param.name])
        sizes = self.solve({name: array.shape for name, array in buffers.items()}, given_sizes)
        if not self.written.isdisjoint(buffers):
            self._check_overlap(buffers)
        arrays += [self._new_output(param, sizes) for param in params[len(args) :]]
        return arrays, sizes

    def tell_autograd(self, args: Sequence[Any]) -> None:
        """Comes between `bind` and the run. PyTorch cannot see what a kernel reads and writes.

        A tensor that is written gets a new version, as with `out=`, so a backward pass that saved
        its old values raises.
        """
        torch = sys.modules.get("torch")
        if torch is None:
            return
        named = zip(self.program.params, args, strict=False)
        tensors = {param.name: arg for param, arg in named if isinstance(arg, torch.Tensor)}
        for name, tensor in tensors.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                warn(
                    f"argument {name} requires grad, but no gradient flows through"
                    f" {self.program.name}; pass {name}.detach(), or call it under torch.no_grad()"
                )
        for name in self.written & tensors.keys():
            torch.autograd.graph.increment_version(tensors[name])

    def results(self, args: Sequence[Any], arrays: Sequence[Array]) -> Any:
        """What a call returns: the outputs that it allocated, as the inputs' kind of array."""
        library = library_among(args)
        outputs = tuple(to_library(array, library) for array in arrays[len(args) :])
        if len(outputs) == 1:
            return outputs[0]
        return outputs or None

    def _check_count(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        names = [param.name for param in self.program.params]
        if len(args) > len(names):
            raise CallError(
                f"{self.program.name} takes {len(names)} arguments ({', '.join(names)}), not"
                f" {len(args)}"
            )
        for name in names:
            if name in keywords and name not in self.sizes:
                raise CallError(
                    f"argument {name} is given by name, as only a size can be; numbers and arrays"
                    " are passed by position"
                )
        for name in names[len(args) :]:
            if name not in self.pure_outputs:
                raise CallError(
                    f"argument {name} is missing; only outputs at the end, whose old values are"
                    " not used, may be left out"
                )

    def _array(self, param: Buffer, arg: Any) -> Array:
        name, shape = param.name, self.shapes[param.name]
        array, is_writable = view_of(name, arg)
        native_dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if native_dtype != param.dtype.dtype:
            given = from_numpy(array.dtype) or array.dtype
            raise CallError(
                f"argument {name} has dtype {given}, but the program takes {param.dtype}"
            )
        if array.ndim != len(shape):
            raise CallError(
                f"argument {name} has shape {array.shape}, but the program takes rank"
                f" {len(shape)}: {list(shape)}"
            )
        if name not in self.written:
            return array
        if not is_writable:
            advice = "; leave it out to get a new array" if name in self.pure_outputs else ""
            raise CallError(f"output {name} is read-only{advice}")
        if overlaps_itself(array):
            raise CallError(
                f"output {name} has elements that share memory, as a broadcast array's do"
            )
        return array

    def _check_overlap(self, buffers: Mapping[str, Array]) -> None:
        if overlap := first_overlap(buffers, self.written):
            output, other = overlap
            raise CallError(f"output {output} overlaps argument {other} in memory; pass a copy")

    def _new_output(self, param: Buffer | Scalar, sizes: Mapping[str, int]) -> Array:
        shape = self.shape(param.name, sizes)
        is_all_written = self.pure_outputs[param.name]
        allocate = np.empty if is_all_written else np.zeros
        try:
            return allocate(shape, param.dtype.dtype)
        except (ValueError, MemoryError) as error:
            raise CallError(
                f"output {param.name} of shape {shape} cannot be allocated: {error}"
            ) from None

    # Sizes

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape in which an argument is stored."""
        return tuple(evaluate(extent, sizes) for extent in self.shapes[name])

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Whether these sizes pass the program's asserts, and give no negative dimension."""
        return all(evaluate(test, sizes) for test in context(self.program))

    def partial_sizes(self, shapes: Shapes) -> dict[str, int]:
        """The sizes that the shapes of some arguments give. Nothing is checked."""
        return {name: size.value for name, size in self._inferred(shapes, {}).items()}

    def solve(self, shapes: Shapes, given: Mapping[str, Any]) -> dict[str, int]:
        """All sizes, from those given and from the shapes. Checks every dimension and assert."""
        sizes = {name: self._given_size(name, value) for name, value in given.items()}
        origins = dict.fromkeys(sizes, "as given")
        for name, (value, argument) in self._inferred(shapes, sizes).items():
            if value >= 2**62:  # an array with no elements can have such a dimension
                raise CallError(
                    f"size {name} must be under 2**62, but it is {value} from {argument}"
                )
            sizes[name] = value
            origins[name] = f"from {argument}"
        for name in self.sizes:
            if name not in sizes:
                raise CallError(
                    f"the arguments' shapes do not give size {name}; pass it by name, as in"
                    f" {name}=8"
                )
        self._check_sizes(shapes, sizes, origins)
        return sizes

    def _given_size(self, name: str, value: Any) -> int:
        if name not in self.sizes:
            raise CallError(unknown("size", name, self.sizes) + " (arrays are passed by position)")
        if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**62:
            raise CallError(f"size {name} must be a whole number from 0 to 2**62, not {value!r}")
        return int(value)

    def _inferred(self, shapes: Shapes, given: Mapping[str, int]) -> dict[str, _InferredSize]:
        """The sizes that are not given, each from the first dimension of the form `a * N + b`.

        A dimension such as `M + N` gets that form once one of the two is known.
        """
        known = dict(given)
        inferred: dict[str, _InferredSize] = {}
        dimensions = [
            (argument, extent, actual)
            for argument, shape in shapes.items()
            for extent, actual in zip(self.shapes[argument], shape, strict=False)
        ]
        has_learnt = True
        while has_learnt:
            has_learnt = False
            for argument, extent, actual in dimensions:
                if len(known) >= len(self.sizes):
                    return inferred
                form = linear(simplify(evaluate(extent, known)))
                match list(form.terms.items()):
                    case [(Size(name), factor)]:
                        known[name] = max((actual - form.constant) // factor, 0)
                        inferred[name] = _InferredSize(known[name], argument)
                        has_learnt = True
        return inferred

    def _check_sizes(
        self, shapes: Shapes, sizes: Mapping[str, int], origins: Mapping[str, str]
    ) -> None:
        def with_sizes(root: object) -> str:
            values = [f"{name}={sizes[name]} {origins[name]}" for name in size_names(root)]
            return f" with {', '.join(values)}" if values else ""

        for name, declared in self.shapes.items():
            expected = self.shape(name, sizes)
            if name in shapes and shapes[name] != expected:
                raise CallError(
                    f"argument {name} has shape {shapes[name]}, but"
                    f" {list(declared)}{with_sizes(declared)} is {expected}"
                )
            if any(evaluate(extent, sizes) < 0 for extent in self.program.buffers[name].shape):
                raise CallError(
                    f"argument {name} would have a negative dimension{with_sizes(declared)}"
                )
        for test in self.program.assumptions:
            if not evaluate(test, sizes):
                raise CallError(f"`assert {test}` fails{with_sizes(test)}")


def _scalar(param: Scalar, arg: Any) -> Array:
    name, dtype = param.name, param.dtype
    value: Any = arg.item() if getattr(arg, "ndim", None) == 0 else arg
    if not isinstance(value, numbers.Real if dtype.is_float else numbers.Integral):
        kind = "number" if dtype.is_float else "whole number"
        raise CallError(f"argument {name} must be a {kind} ({dtype}), not {arg!r}")
    if not dtype.is_float and not dtype.limits[0] <= value <= dtype.limits[1]:
        raise CallError(f"argument {name} is {value}, which {dtype} cannot hold")
    try:
        constant = const(float(value) if dtype.is_float else int(arg), dtype)
        return np.asarray(to_numpy(constant))
    except OverflowError:
        raise CallError(f"argument {name} is too large for {dtype}") from None
