"""A kernel as a function from inputs to outputs, whose shapes a framework may trace."""

import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tir.codegen.runner import Runner
from tir.errors import CallError
from tir.ir.arith import linear
from tir.ir.dtypes import DType
from tir.ir.expr import Expr, Op, Scalar, Size
from tir.ir.program import Buffer

Param = Buffer | Scalar
_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "neg": operator.neg,
}


class Function:
    """The outputs are the arguments whose old values are never read. All others are inputs."""

    def __init__(self, call: Callable[..., Any], runner: Runner) -> None:
        self.call, self.runner, self.signature = call, runner, runner.signature
        self.name, self.params = runner.program.name, runner.program.params
        is_output = self.signature.pure_outputs
        self.inputs = [param for param in self.params if param.name not in is_output]
        self.outputs = [param for param in self.params if param.name in is_output]
        self.updated = [param for param in self.inputs if param.name in self.signature.written]
        self.differentiable = [one for one in self.inputs if _has_gradient(one)]

    @functools.cached_property
    def digest(self) -> str:
        """It is the same in every process, so a framework's stored graphs can name the kernel."""
        text = f"{self.runner.program} {self.runner.target.name} {type(self.runner).__name__}"
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def in_order(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The arguments of the kernel."""
        names = (param.name for param in (*self.inputs, *self.outputs))
        by_name = dict(zip(names, (*inputs, *outputs), strict=True))
        return [by_name[param.name] for param in self.params]

    def check_count(self, inputs: Sequence[Any]) -> None:
        if len(inputs) != len(self.inputs):
            names = ", ".join(param.name for param in self.inputs)
            raise CallError(f"{self.name} takes the inputs ({names}), not {len(inputs)} of them")

    def sizes(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """If the inputs' shapes are symbolic, so are the sizes, and only a call checks them."""
        shapes = {}
        for param, array in zip(self.inputs, inputs, strict=True):
            if isinstance(param, Buffer):
                dtype, rank = str(array.dtype).removeprefix("torch."), len(array.shape)
                if (dtype, rank) != (
                    param.dtype.numpy_name,
                    len(self.signature.shapes[param.name]),
                ):
                    wanted = f"{param.dtype}{list(self.signature.shapes[param.name])}"
                    raise CallError(
                        f"argument {param.name} is {dtype}{list(array.shape)}, but the program"
                        f" takes {wanted}"
                    )
                shapes[param.name] = tuple(array.shape)
        if all(isinstance(extent, int) for shape in shapes.values() for extent in shape):
            return self.signature.solve(shapes, {})
        return self._symbolic_sizes(shapes)

    def _symbolic_sizes(self, shapes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        sizes: dict[str, Any] = {}
        for name, shape in shapes.items():
            for declared, actual in zip(self.signature.shapes[name], shape, strict=True):
                form = linear(declared)
                match list(form.terms.items()):
                    case [(Size(size), factor)] if size not in sizes:
                        sizes[size] = (actual - form.constant) // factor
        for size in self.signature.sizes:
            if size not in sizes:
                raise CallError(f"the symbolic shapes of the inputs do not give size {size}")
        return sizes

    def shape(self, param: Param, sizes: Mapping[str, Any], extremes: Any) -> tuple[Any, ...]:
        """`extremes` has the framework's minimum and maximum of symbolic sizes."""
        functions = {**_ARITHMETIC, "minimum": extremes[0], "maximum": extremes[1]}

        def value(extent: Expr) -> Any:
            match extent:
                case Size(name):
                    return sizes[name]
                case Op(name, args) if name in functions:
                    return functions[name](*map(value, args))
                case int():
                    return extent
            raise CallError(f"the extent {extent} of {param.name} cannot be traced")

        return tuple(map(value, self.signature.shapes[param.name]))

    def input_gradients(
        self, backward: Callable[..., Any], inputs: Sequence[Any], gradients: Sequence[Any]
    ) -> tuple[Any, ...]:
        """From those of the outputs. An input that has none gets None."""
        outputs = zip(self.outputs, gradients, strict=True)
        given = [gradient for param, gradient in outputs if param.dtype.is_float]
        results = iter(unpacked(backward(*inputs, *given)))
        return tuple(next(results) if x in self.differentiable else None for x in self.inputs)

    def check_backward(self, backward: "Function") -> None:
        """Only floats have gradients."""
        if self.updated:
            name = self.updated[0].name
            raise CallError(f"{self.name} updates {name} in place, so it cannot have a backward")
        taken = [*self.inputs, *filter(_has_gradient, self.outputs)]
        for wanted, given, verb in (
            (taken, backward.inputs, "take the inputs and the outputs' gradients"),
            (self.differentiable, backward.outputs, "give the gradients of the inputs"),
        ):
            if backward.updated or list(map(_kind, wanted)) != list(map(_kind, given)):
                raise CallError(
                    f"the backward kernel must {verb}, like ({_listed(wanted)}), but"
                    f" {backward.name} has ({_listed(given)})"
                )


def unpacked(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _has_gradient(param: Param) -> bool:
    return isinstance(param, Buffer) and param.dtype.is_float


def _kind(param: Param) -> tuple[DType, int | None]:
    return param.dtype, len(param.shape) if isinstance(param, Buffer) else None


def _listed(params: Sequence[Param]) -> str:
    types = (f"{x.dtype}{list(x.shape) if isinstance(x, Buffer) else ''}" for x in params)
    return ", ".join(f"{one.name}: {of}" for one, of in zip(params, types, strict=True))
