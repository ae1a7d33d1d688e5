"""Runs what a kernel is compared with: a program, or a function on arrays."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tir.codegen.harness.inputs import Arrays
from tir.errors import CallError, ValidationError
from tir.ir.expr import Scalar
from tir.ir.program import Buffer, Program
from tir.running.arguments import Signature
from tir.running.interpreter import Interpreter


class Reference:
    """Runs on arrays in their logical shapes, whatever their layouts."""

    def __init__(self, reference: Program | Callable[..., Any], signature: Signature) -> None:
        """`signature` is that of the program under test."""
        self.reference, self.signature = reference, signature
        self.extra_sizes: set[str] = set()  # that only the reference has
        if isinstance(reference, Program):
            _require_same_arguments(signature.program, reference)
            bare = _without_layouts(reference)
            self.interpreter, self.own_signature = Interpreter(bare), Signature(bare)
            self.extra_sizes = set(self.own_signature.sizes) - set(signature.sizes)
        elif not callable(reference):
            raise ValidationError(
                f"the reference must be a program or a function, not a {type(reference).__name__}"
            )

    def run(self, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
        """Copies of all the arguments, as the reference leaves them."""
        arrays = {name: array.copy() for name, array in args.items()}
        if isinstance(self.reference, Program):
            self._interpret(arrays, sizes)
        else:
            with np.errstate(all="ignore"):
                self._call(self.reference, arrays)
        return arrays

    def _interpret(self, arrays: Arrays, sizes: Mapping[str, int]) -> None:
        own = self.own_signature
        names = (param.name for param in own.program.params)
        renamed = dict(zip(names, arrays.values(), strict=True))
        shapes = {name: renamed[name].shape for name in own.shapes}
        try:
            hidden = set(own.sizes) - set(own.partial_sizes(shapes))
            by_name = {name: size for name, size in sizes.items() if name in hidden}
            self.interpreter.run(renamed, own.solve(shapes, by_name))
        except CallError as error:
            raise ValidationError(
                f"the reference cannot run: {error}."
                " If random data does not suit it, pass inputs={...}."
            ) from None

    def _call(self, function: Callable[..., Any], arrays: Arrays) -> None:
        params = self.signature.program.params
        takes_all = _required_argument_count(function) == len(params)
        passed = {}
        for param in params:
            if takes_all or param.name not in self.signature.pure_outputs:
                array = arrays[param.name]
                passed[param.name] = array[()] if isinstance(param, Scalar) else array
        try:
            result = function(*passed.values())
        except Exception as error:
            error.add_note(_about_call(passed))
            raise
        if result is None and takes_all:
            return
        outputs = [name for name in arrays if name in self.signature.written]
        results = result if isinstance(result, tuple | list) else (result,)
        if result is None or len(results) != len(outputs):
            raise ValidationError(
                f"the reference must return {', '.join(outputs)},"
                f" or take all {len(arrays)} arguments and write to them"
            )
        for name, one in zip(outputs, results, strict=True):
            if np.shape(one) != arrays[name].shape:
                raise ValidationError(
                    f"the reference gives shape {np.shape(one)} for {name},"
                    f" which has shape {arrays[name].shape}"
                )
            arrays[name] = np.asarray(one).astype(arrays[name].dtype)


def _require_same_arguments(program: Program, reference: Program) -> None:
    def kinds(one: Program) -> list[object]:
        return [(type(param), param.dtype) for param in one.params]

    if kinds(program) != kinds(reference):
        heads = "\n".join(str(one).partition("\n")[0] for one in (program, reference))
        raise ValidationError(f"the program and the reference take different arguments:\n{heads}")


def _without_layouts(program: Program) -> Program:
    params = tuple(
        replace(param, layout=None) if isinstance(param, Buffer) else param
        for param in program.params
    )
    return replace(program, params=params)


def _required_argument_count(function: Callable[..., Any]) -> int | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):  # a function written in C may have no signature
        return None
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(one.kind in positional and one.default is one.empty for one in parameters)


def _about_call(passed: Arrays) -> str:
    """A note for an error that the user's function has raised."""
    shapes = ", ".join(f"{name} of shape {value.shape}" for name, value in passed.items())
    note = f"validate called the reference with {shapes or 'no arguments'}."
    if any(value.size == 0 for value in passed.values()):
        note += " If it takes no empty array, list the `sizes` to try."
    return note
