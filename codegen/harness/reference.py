"""Runs what a kernel is compared with: a program, or a function on arrays."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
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
        self.reference, self.signature, self.extra_sizes = reference, signature, set()
        params = signature.program.params
        if isinstance(reference, Program):
            kinds = [
                [(type(param), param.dtype) for param in one] for one in (reference.params, params)
            ]
            if kinds[0] != kinds[1]:
                raise ValidationError(
                    "the program and the reference take different"
                    f" arguments:\n{_head(signature.program)}\n{_head(reference)}"
                )
            bare = replace(
                reference,
                params=tuple(
                    replace(one, layout=None) if isinstance(one, Buffer) else one
                    for one in reference.params
                ),
            )
            self.interpreter, self.theirs = Interpreter(bare), Signature(bare)
            self.extra_sizes = set(self.theirs.sizes) - set(signature.sizes)
        elif not callable(reference):
            raise ValidationError(
                f"the reference must be a program or a function, not a {type(reference).__name__}"
            )

    def run(self, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
        arrays = {name: array.copy() for name, array in args.items()}
        if not isinstance(self.reference, Program):
            with np.errstate(all="ignore"):
                return self._call(self.reference, arrays)
        theirs = {
            param.name: array
            for param, array in zip(self.reference.params, arrays.values(), strict=True)
        }
        try:
            shapes = {name: theirs[name].shape for name in self.theirs.shapes}
            known = self.theirs.partial_sizes(shapes)
            self.interpreter.run(
                theirs,
                self.theirs.solve(
                    shapes,
                    {
                        name: sizes[name]
                        for name in self.theirs.sizes
                        if name in sizes.keys() - known
                    },
                ),
            )
        except CallError as error:
            raise ValidationError(
                f"the reference cannot run: {error}. If random data does not suit it, pass"
                " inputs={...}."
            ) from None
        return arrays

    def _call(self, function: Callable[..., Any], arrays: Arrays) -> Arrays:
        signature = self.signature
        values = {
            param.name: arrays[param.name][()] if isinstance(param, Scalar) else arrays[param.name]
            for param in signature.program.params
        }
        required = None
        with suppress(ValueError, TypeError):  # a function written in C may have no signature
            parameters = inspect.signature(function).parameters.values()
            required = sum(
                one.default is one.empty
                and one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
                for one in parameters
            )
        takes_all = required == len(values)
        passed = {
            name: value
            for name, value in values.items()
            if takes_all or name not in signature.pure_outputs
        }
        try:
            result = function(*passed.values())
        except Exception as error:
            shapes = ", ".join(f"{name} of shape {value.shape}" for name, value in passed.items())
            advice = " If it takes no empty array, list the `sizes` to try." * any(
                not one.size for one in passed.values()
            )
            error.add_note(
                f"validate called the reference with {shapes or 'no arguments'}.{advice}"
            )
            raise
        if result is None and takes_all:
            return arrays
        outputs, results = (
            [name for name in arrays if name in signature.written],
            result if isinstance(result, tuple | list) else (result,),
        )
        if result is None or len(results) != len(outputs):
            raise ValidationError(
                f"the reference must return {', '.join(outputs)}, or take all {len(arrays)}"
                " arguments and write to them"
            )
        for name, one in zip(outputs, results, strict=True):
            if np.shape(one) != arrays[name].shape:
                raise ValidationError(
                    f"the reference gives shape {np.shape(one)} for {name}, which has shape"
                    f" {arrays[name].shape}"
                )
            arrays[name] = np.asarray(one).astype(arrays[name].dtype)
        return arrays


def _head(program: Program) -> str:
    return str(program).partition("\n")[0]
