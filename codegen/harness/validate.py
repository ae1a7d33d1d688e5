"""Compiles a program and compares its kernel with a reference."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tir.arguments import Array, Signature, evaluate
from tir.codegen.build import architecture_of, build, can_run
from tir.codegen.c.kernel import Kernel
from tir.codegen.c.sandbox import run_guarded
from tir.codegen.harness.compare import holds_floats, jittered, tolerance, wrong_elements
from tir.codegen.harness.sizes import hurtful_sizes
from tir.dtypes import DType
from tir.errors import CallError, ValidationError, unknown
from tir.expr import Scalar
from tir.interpreter import Interpreter, placement
from tir.layout import stored_shape
from tir.stmt import Buffer, Program

Arrays = dict[str, Array]
SECOND_OPINIONS = 4


@dataclass(frozen=True)
class Report:
    """What a validation that passed has tried."""

    target: str
    sizes: list[dict[str, int]]
    runs: int

    def __repr__(self) -> str:
        return f"passed on {self.target}: {self.runs} runs at {len(self.sizes)} size{'s' * (len(self.sizes) != 1)}"


def validate(
    program: Program,
    reference: Program | Callable[..., Any],
    target: str = "c",
    sizes: Sequence[Mapping[str, int]] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    sanitize: bool = False,
    emulate: bool = False,
) -> Report:
    """Raises ValidationError unless the program's kernel gives what the reference gives.

    `reference` is a program, or a NumPy function that takes the inputs and returns the outputs, or takes all arguments
    and writes to them. `sizes` lists the sizes to try; by default they are 0, 1 and each factor in the schedule, less and
    plus one. `inputs` replaces random data, by name, with an array, a number, or a function `(rng, shape, sizes)`.
    `sanitize` runs the kernel under AddressSanitizer and UBSan, unless it runs on a card. `emulate` keeps it off the card.
    """
    architecture = architecture_of(target, program) if isinstance(program, Program) else None
    on_card = architecture is not None and not emulate and can_run(architecture)
    kernel, given = build(program, target, emulate=not on_card), dict(inputs or {})
    run = _run_on_card if on_card else functools.partial(run_guarded, sanitize=sanitize)
    signature = Signature(program)
    for name in given.keys() - {param.name for param in program.params}:
        raise ValidationError(unknown("argument", name, (param.name for param in program.params)))
    fixed = signature.partial_sizes(
        {name: np.shape(one) for name, one in given.items() if name in signature.shapes and np.ndim(one)}
    )
    chosen: list[Any] = hurtful_sizes(program, fixed) if sizes is None else [sizes] if isinstance(sizes, Mapping) else list(sizes)
    if not chosen:
        raise ValidationError("there are no sizes to try; pass some that the program's asserts allow, as in sizes=[{'N': 8}]")
    oracle, runs = _Reference(reference, signature), 0
    for wanted in chosen:
        try:
            own = signature.solve(
                {}, {**fixed, **{name: value for name, value in wanted.items() if name not in oracle.extra_sizes}}
            )
        except CallError as error:
            raise ValidationError(f"the sizes {dict(wanted)} do not fit the program: {error}") from None
        rng = np.random.default_rng([seed, *own.values()])
        plain = _arguments(signature, own, given, rng)
        special = _with_specials(plain, {*given, *signature.pure_outputs, *program.finite}, rng)
        for args, placements, data in [
            (plain, (True, False), "random data"),
            *((one, (True,), "infs and NaNs") for one in special),
        ]:
            place = (
                f"at {', '.join(f'{name}={value}' for name, value in own.items()) or 'its fixed sizes'}, seed {seed}, on {data}"
            )
            try:
                expected = oracle.run(args, own)
                for at_end in placements:
                    got = _unpacked(program, run(kernel, _packed(program, args, own), own, at_end), own)
                    _compare({**args, **got}, expected, args, oracle, own, rng)
                    runs += 1
            except ValidationError as error:
                raise ValidationError(f"{program.name} {place}: {error}") from None
    where = target if architecture is None else f"cuda:{architecture} ({'the card' if on_card else 'emulated'})"
    return Report(where, [dict(one) for one in chosen], runs)


def _run_on_card(kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], at_end: bool) -> Arrays:
    """A card has no guard pages."""
    arrays = {name: array.copy() for name, array in args.items()}
    try:
        kernel(*arrays.values(), **sizes)
    except CallError as error:
        raise ValidationError(str(error)) from None
    return arrays


class _Reference:
    """Runs on arrays in their logical shapes, whatever their layouts."""

    def __init__(self, reference: Program | Callable[..., Any], signature: Signature) -> None:
        self.reference, self.signature, self.extra_sizes = reference, signature, set()
        params = signature.program.params
        if isinstance(reference, Program):
            kinds = [[(type(param), param.dtype) for param in one] for one in (reference.params, params)]
            if kinds[0] != kinds[1]:
                raise ValidationError(
                    f"the program and the reference take different arguments:\n{_head(signature.program)}\n{_head(reference)}"
                )
            bare = replace(
                reference, params=tuple(replace(one, layout=None) if isinstance(one, Buffer) else one for one in reference.params)
            )
            self.interpreter, self.theirs = Interpreter(bare), Signature(bare)
            self.extra_sizes = set(self.theirs.sizes) - set(signature.sizes)
        elif not callable(reference):
            raise ValidationError(f"the reference must be a program or a function, not a {type(reference).__name__}")

    def run(self, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
        arrays = {name: array.copy() for name, array in args.items()}
        if not isinstance(self.reference, Program):
            with np.errstate(all="ignore"):
                return self._call(self.reference, arrays)
        theirs = {param.name: array for param, array in zip(self.reference.params, arrays.values(), strict=True)}
        try:
            shapes = {name: theirs[name].shape for name in self.theirs.shapes}
            known = self.theirs.partial_sizes(shapes)
            self.interpreter.run(
                theirs,
                self.theirs.solve(shapes, {name: sizes[name] for name in self.theirs.sizes if name in sizes.keys() - known}),
            )
        except CallError as error:
            raise ValidationError(
                f"the reference cannot run: {error}. If random data does not suit it, pass inputs={{...}}."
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
                one.default is one.empty and one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD) for one in parameters
            )
        takes_all = required == len(values)
        passed = {name: value for name, value in values.items() if takes_all or name not in signature.pure_outputs}
        try:
            result = function(*passed.values())
        except Exception as error:
            shapes = ", ".join(f"{name} of shape {value.shape}" for name, value in passed.items())
            advice = " If it takes no empty array, list the `sizes` to try." * any(not one.size for one in passed.values())
            error.add_note(f"validate called the reference with {shapes or 'no arguments'}.{advice}")
            raise
        if result is None and takes_all:
            return arrays
        outputs, results = (
            [name for name in arrays if name in signature.written],
            result if isinstance(result, tuple | list) else (result,),
        )
        if result is None or len(results) != len(outputs):
            raise ValidationError(
                f"the reference must return {', '.join(outputs)}, or take all {len(arrays)} arguments and write to them"
            )
        for name, one in zip(outputs, results, strict=True):
            if np.shape(one) != arrays[name].shape:
                raise ValidationError(
                    f"the reference gives shape {np.shape(one)} for {name}, which has shape {arrays[name].shape}"
                )
            arrays[name] = np.asarray(one).astype(arrays[name].dtype)
        return arrays


def _head(program: Program) -> str:
    return str(program).partition("\n")[0]


def _random(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator, least: int) -> Array:
    values = (
        rng.standard_normal(shape)
        if dtype.is_float
        else rng.integers(max(least, dtype.limits[0]), min(9, dtype.limits[1]) + 1, shape)
    )
    return np.asarray(values).astype(dtype.dtype)


def _arguments(signature: Signature, sizes: Mapping[str, int], given: Mapping[str, Any], rng: np.random.Generator) -> Arrays:
    args = {}
    for param in signature.program.params:
        dtype, shape = param.dtype, tuple(evaluate(extent, sizes) for extent in getattr(param, "shape", ()))
        if param.name in given:
            value = np.asarray(one(rng, shape, dict(sizes)) if callable(one := given[param.name]) else one)
            if value.ndim and value.shape != shape:
                raise ValidationError(
                    f"the input for {param.name} has shape {value.shape}, but at the sizes {dict(sizes)} it needs {shape}"
                )
            args[param.name] = np.broadcast_to(value, shape).astype(dtype.dtype, order="C")
        elif param.name in signature.pure_outputs and dtype.kind != "b":
            args[param.name] = np.full(shape, np.nan if dtype.is_float else dtype.limits[1] // 3 * 2, dtype.dtype)
        else:
            args[param.name] = _random(dtype, shape, rng, least=-9 if isinstance(param, Buffer) else 0)
    return args


def _with_specials(args: Arrays, kept: set[str], rng: np.random.Generator) -> list[Arrays]:
    """Runs with a few infs, and a few NaNs: few, or all results would be NaN. The corners are where padding meets data."""
    floats = [name for name, array in args.items() if name not in kept and array.size > 1 and holds_floats(array)]
    runs = []
    for values in ((np.inf, -np.inf), (-np.inf, np.nan)) if floats else ():
        runs.append(changed := {name: array.copy() for name, array in args.items()})
        for name in floats:
            flat = changed[name].reshape(-1)
            flat[[rng.choice([0, flat.size - 1]), rng.integers(flat.size)]] = values
    return runs


def _packed(program: Program, args: Arrays, sizes: Mapping[str, int]) -> Arrays:
    packed = dict(args)
    for name, buffer in program.buffers.items():
        if name in args and buffer.layout:
            hole = np.nan if buffer.dtype.is_float else 1
            packed[name] = np.full([evaluate(extent, sizes) for extent in stored_shape(buffer)], hole, buffer.dtype.dtype)
            packed[name][placement(buffer, sizes)] = args[name]
    return packed


def _unpacked(program: Program, results: Arrays, sizes: Mapping[str, int]) -> Arrays:
    buffers = program.buffers
    return {
        name: np.asarray(array[placement(buffers[name], sizes)]) if buffers[name].layout else array
        for name, array in results.items()
    }


def _compare(
    got: Arrays, expected: Arrays, args: Arrays, oracle: _Reference, sizes: Mapping[str, int], rng: np.random.Generator
) -> None:
    with np.errstate(all="ignore"):
        for name, want in expected.items():
            if got[name] is args[name] and want.tobytes() == args[name].tobytes():
                continue
            relative = tolerance(oracle.signature.program, sizes, name)
            if (wrong := wrong_elements(got[name], want, relative)).any() and relative:
                # Where terms cancel, rounding is large beside the result. The reference shows how large, on nudged inputs.
                others = [
                    oracle.run({key: jittered(one, relative, rng) for key, one in args.items()}, sizes)
                    for _ in range(SECOND_OPINIONS)
                ]
                spread = np.max(
                    [np.nan_to_num(np.abs(one[name].astype(float) - want.astype(float)), posinf=0) for one in others], axis=0
                )
                wrong = wrong_elements(got[name], want, relative, 2 * spread)
                for one in others:
                    wrong = wrong & wrong_elements(got[name], one[name], relative)
            if wrong.any():
                at = tuple(int(index) for index in np.argwhere(wrong)[0])
                allowed = f"the relative tolerance is {relative:.1e}" if relative else "they must match exactly"
                raise ValidationError(
                    f"{name}[{', '.join(map(str, at)) or '()'}] is {got[name][at]!s}, but the reference gives {want[at]!s} "
                    f"({wrong.sum()} of {wrong.size} elements are wrong; {allowed})"
                )
