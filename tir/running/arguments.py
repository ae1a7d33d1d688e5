"""Checks a call's arguments against a program, and solves its sizes.

The interpreter and kernels share it.
"""

from __future__ import annotations

import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tir.analysis.dataflow import needs_initial_value
from tir.analysis.facts import context
from tir.errors import CallError, unknown, warn
from tir.ir.arith import linear, simplify
from tir.ir.dtypes import bf16, from_numpy
from tir.ir.expr import Expr, Scalar, Size, const, number, to_numpy
from tir.ir.layouts import stored_shape
from tir.ir.program import Buffer, Program
from tir.ir.traversal import rewrite, size_names
from tir.ir.tree import written

Array = np.ndarray[Any, Any]


def evaluate(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """The value of an expression of sizes, or what is left of it if some are missing."""
    return number(rewrite(expr, lambda size: sizes.get(size.name), Size))


class Signature:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes = size_names(program.params)
        self.shapes = {
            param.name: stored_shape(param) for param in program.params if isinstance(param, Buffer)
        }
        self.written = written(program.body) & set(self.shapes)

    @functools.cached_property
    def pure_outputs(self) -> dict[str, bool]:
        """The arguments that are written and whose first values are never read, and whether all of
        each is written.
        """
        found = {name: needs_initial_value(self.program, name) for name in self.written}
        return {
            name: not is_left and self.program.buffers[name].layout is None
            for name, (is_read, is_left) in found.items()
            if not is_read
        }

    def bind(
        self, args: Sequence[Any], given_sizes: Mapping[str, Any]
    ) -> tuple[list[Array], dict[str, int]]:
        """Each argument as a NumPy array over the caller's memory, then new arrays for outputs left
        out; and the sizes.
        """
        params = self.program.params
        missing = params[len(args) :]
        if len(args) > len(params):
            raise CallError(
                f"{self.program.name} takes {len(params)} arguments"
                f" ({', '.join(one.name for one in params)}), not {len(args)}"
            )
        if by_name := [
            param.name
            for param in params
            if param.name in given_sizes and param.name not in self.sizes
        ]:
            raise CallError(
                f"argument {by_name[0]} is given by name, as only a size can be; numbers and arrays"
                " are passed by position"
            )
        if needed := [param.name for param in missing if param.name not in self.pure_outputs]:
            raise CallError(
                f"argument {needed[0]} is missing; only outputs at the end, whose old values are"
                " not used, may be left out"
            )
        arrays = [
            _scalar(param, arg) if isinstance(param, Scalar) else self._array(param, arg)
            for param, arg in zip(params, args, strict=False)
        ]
        named = {
            param.name: array
            for param, array in zip(params, arrays, strict=False)
            if isinstance(param, Buffer)
        }
        sizes = self.solve({name: array.shape for name, array in named.items()}, given_sizes)
        for (one, first), (other, second) in itertools.permutations(named.items(), 2):
            if one in self.written and _overlap(first, second):
                raise CallError(f"output {one} overlaps argument {other} in memory; pass a copy")
        for param in missing:
            shape = self.shape(param.name, sizes)
            try:
                arrays.append(
                    (np.empty if self.pure_outputs[param.name] else np.zeros)(
                        shape, param.dtype.dtype
                    )
                )
            except (ValueError, MemoryError) as error:
                raise CallError(
                    f"output {param.name} of shape {shape} cannot be allocated: {error}"
                ) from None
        return arrays, sizes

    def tell_autograd(self, args: Sequence[Any]) -> None:
        """Comes between `bind` and the run. PyTorch cannot see what a kernel reads and writes.

        A tensor that is written gets a new version, as with `out=`, so a backward pass that saved
        its old values raises.
        """
        if (torch := sys.modules.get("torch")) is None:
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

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(extent, sizes) for extent in self.shapes[name])

    def _array(self, param: Buffer, arg: Any) -> Array:
        array, is_writable = _view(param.name, arg)
        if (
            array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        ) != param.dtype.dtype:
            raise CallError(
                f"argument {param.name} has dtype {from_numpy(array.dtype) or array.dtype}, but the"
                f" program takes {param.dtype}"
            )
        if array.ndim != len(shape := self.shapes[param.name]):
            raise CallError(
                f"argument {param.name} has shape {array.shape}, but the program takes rank"
                f" {len(shape)}: {list(shape)}"
            )
        if param.name in self.written:
            if not is_writable:
                raise CallError(
                    f"output {param.name} is read-only"
                    + "; leave it out to get a new array" * (param.name in self.pure_outputs)
                )
            if _overlaps_itself(array):
                raise CallError(
                    f"output {param.name} has elements that share memory, as a broadcast array's do"
                )
        return array

    def _inferred(
        self, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, int]
    ) -> dict[str, tuple[int, str]]:
        """The other sizes that some dimension `a * N + b` gives, and that dimension's buffer."""
        dimensions = [
            (name, *pair)
            for name, shape in shapes.items()
            for pair in zip(self.shapes[name], shape, strict=False)
        ]
        sizes, found = dict(given), {}
        for name, extent, actual in dimensions * len(self.sizes):
            if len(sizes) < len(self.sizes):
                match list((form := linear(simplify(evaluate(extent, sizes)))).terms.items()):
                    case [(Size(size), factor)]:
                        sizes[size] = max((actual - form.constant) // factor, 0)
                        found[size] = sizes[size], name
        return found

    def partial_sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        return {size: value for size, (value, _) in self._inferred(shapes, {}).items()}

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(test, sizes) for test in context(self.program))

    def solve(
        self, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, Any]
    ) -> dict[str, int]:
        """Takes each size from a dimension `a * N + b`, then checks all dimensions and asserts."""
        sizes, origins = {}, {}
        for name, value in given.items():
            if name not in self.sizes:
                raise CallError(
                    unknown("size", name, self.sizes) + " (arrays are passed by position)"
                )
            if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**62:
                raise CallError(
                    f"size {name} must be a whole number from 0 to 2**62, not {value!r}"
                )
            sizes[name], origins[name] = int(value), "as given"
        for size, (value, name) in self._inferred(shapes, sizes).items():
            if value >= 2**62:  # an array with no elements can have such a dimension
                raise CallError(f"size {size} must be under 2**62, but it is {value} from {name}")
            sizes[size], origins[size] = value, f"from {name}"
        if unsolved := [name for name in self.sizes if name not in sizes]:
            raise CallError(
                f"the arguments' shapes do not give size {unsolved[0]}; pass it by name, as in"
                f" {unsolved[0]}=8"
            )

        def because(root: object) -> str:
            return "".join(
                f", {name}={sizes[name]} {origins[name]}" for name in size_names(root)
            ).replace(",", " with", 1)

        for name, declared in self.shapes.items():
            expected = self.shape(name, sizes)
            if name in shapes and shapes[name] != expected:
                raise CallError(
                    f"argument {name} has shape {shapes[name]}, but"
                    f" {list(declared)}{because(declared)} is {expected}"
                )
            if any(evaluate(extent, sizes) < 0 for extent in self.program.buffers[name].shape):
                raise CallError(
                    f"argument {name} would have a negative dimension{because(declared)}"
                )
        for test in self.program.assumptions:
            if not evaluate(test, sizes):
                raise CallError(f"`assert {test}` fails{because(test)}")
        return sizes

    def results(self, args: Sequence[Any], arrays: Sequence[Array]) -> Any:
        """What a call returns: the outputs that it allocated, as the inputs' kind of array."""
        wrap = next(filter(None, map(_wrapper, args)), None)
        made = tuple(wrap(array) if wrap else array for array in arrays[len(args) :])
        return made[0] if len(made) == 1 else made or None


def _scalar(param: Scalar, arg: Any) -> Array:
    value: Any = arg.item() if getattr(arg, "ndim", None) == 0 else arg
    if not isinstance(value, numbers.Real if param.dtype.is_float else numbers.Integral):
        raise CallError(
            f"argument {param.name} must be a"
            f" {'number' if param.dtype.is_float else 'whole number'} ({param.dtype}), not {arg!r}"
        )
    if not param.dtype.is_float and not param.dtype.limits[0] <= value <= param.dtype.limits[1]:
        raise CallError(f"argument {param.name} is {value}, which {param.dtype} cannot hold")
    try:
        return np.asarray(
            to_numpy(const(float(value) if param.dtype.is_float else int(arg), param.dtype))
        )
    except OverflowError:
        raise CallError(f"argument {param.name} is too large for {param.dtype}") from None


def _library(arg: Any) -> str | None:
    """Only a library that is already imported can have made the argument."""
    kinds = {"torch": "Tensor", "jax": "Array"}
    return next(
        (
            name
            for name, kind in kinds.items()
            if name in sys.modules and isinstance(arg, getattr(sys.modules[name], kind))
        ),
        None,
    )


def _view(name: str, arg: Any) -> tuple[Array, bool]:
    """The argument's memory as a NumPy array, and whether a kernel may write to it."""
    if isinstance(arg, np.ma.MaskedArray):
        raise CallError(
            f"argument {name} is a masked array, and a kernel would ignore the mask; pass"
            f" {name}.filled(...)"
        )
    if isinstance(arg, np.ndarray | np.generic):
        return np.asarray(arg), isinstance(arg, np.ndarray) and arg.flags.writeable
    if not hasattr(arg, "__dlpack__"):
        raise CallError(
            f"argument {name} must be a NumPy, PyTorch or JAX array, not a {type(arg).__name__}"
        )
    library = _library(arg)
    try:
        if library == "torch":
            is_lazy, arg = arg.is_neg(), arg.detach().resolve_neg()
            if (
                str(arg.dtype) == "torch.bfloat16"
            ):  # NumPy's DLPack has no bf16, so the bits travel as integers
                return (
                    np.from_dlpack(arg.view(sys.modules["torch"].int16)).view(bf16.dtype),
                    not is_lazy,
                )
            return np.from_dlpack(arg), not is_lazy
        array = (
            np.asarray(arg)
            if library == "jax" and arg.dtype.name == bf16.numpy_name
            else np.from_dlpack(arg)
        )
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise CallError(
            f"argument {name} is not an array in this machine's main memory: {error}"
        ) from None
    return array, library != "jax" and array.flags.writeable


def _wrapper(arg: Any) -> Callable[[Array], Any] | None:
    if (library := _library(arg)) is None:
        return None
    module = sys.modules[library]
    if library == "jax":
        return functools.partial(_to_jax, module)
    return lambda array: (
        module.from_numpy(array.view(np.int16)).view(module.bfloat16)
        if from_numpy(array.dtype) is bf16
        else module.from_numpy(array)
    )


def _to_jax(jax: Any, array: Array) -> Any:
    """By default, JAX would cut 64-bit elements down to 32 without a word."""
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        return jax.device_put(array)


def _overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=10**6)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    span = array.itemsize
    for stride, extent in sorted(
        (abs(stride), extent)
        for stride, extent in zip(array.strides, array.shape, strict=True)
        if extent > 1
    ):
        if stride < span:
            return array.size > 0
        span += stride * (extent - 1)
    return False
