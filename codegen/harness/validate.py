"""Compiles a program and compares its kernel with a reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.codegen.build import architecture_of, build, can_run
from tir.codegen.harness.compare import jittered, tolerance, wrong_elements
from tir.codegen.harness.inputs import Arrays, packed, random_arguments, unpacked, with_specials
from tir.codegen.harness.reference import Reference
from tir.codegen.harness.sandbox import run_guarded
from tir.codegen.harness.sizes import hurtful_sizes
from tir.codegen.kernel import Kernel
from tir.errors import CallError, ValidationError, unknown
from tir.ir.program import Program
from tir.running.arguments import Array, Signature
from tir.targets.target import Target

SECOND_OPINIONS = 4


@dataclass(frozen=True)
class Report:
    """What a validation that passed has tried."""

    target: str
    sizes: list[dict[str, int]]
    runs: int

    def __repr__(self) -> str:
        return (
            f"passed on {self.target}: {self.runs} runs at {len(self.sizes)}"
            f" size{'s' * (len(self.sizes) != 1)}"
        )


def validate(
    program: Program,
    reference: Program | Callable[..., Any],
    target: str | Target = "c",
    sizes: Sequence[Mapping[str, int]] | None = None,
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    sanitize: bool = False,
    emulate: bool = False,
) -> Report:
    """Raises ValidationError unless the program's kernel gives what the reference gives.

    `reference` is a program, or a NumPy function that takes the inputs and returns the outputs, or
    takes all arguments and writes to them. `sizes` lists the sizes to try; by default they are 0, 1
    and each factor in the schedule, less and plus one. `inputs` replaces random data, by name, with
    an array, a number, or a function `(rng, shape, sizes)`. `sanitize` runs the kernel under
    AddressSanitizer and UBSan, unless it runs on a card. `emulate` keeps it off the card.
    """
    architecture = architecture_of(target, program) if isinstance(program, Program) else None
    on_card = architecture is not None and not emulate and can_run(architecture)
    kernel, given = build(program, target, emulate=not on_card), dict(inputs or {})
    run = _run_on_card if on_card else functools.partial(run_guarded, sanitize=sanitize)
    signature = Signature(program)
    for name in given.keys() - {param.name for param in program.params}:
        raise ValidationError(unknown("argument", name, (param.name for param in program.params)))
    fixed = signature.partial_sizes(
        {
            name: np.shape(one)
            for name, one in given.items()
            if name in signature.shapes and np.ndim(one)
        }
    )
    chosen: list[Any] = (
        hurtful_sizes(program, fixed)
        if sizes is None
        else [sizes]
        if isinstance(sizes, Mapping)
        else list(sizes)
    )
    if not chosen:
        raise ValidationError(
            "there are no sizes to try; pass some that the program's asserts allow, as in"
            " sizes=[{'N': 8}]"
        )
    oracle, runs = Reference(reference, signature), 0
    for wanted in chosen:
        try:
            own = signature.solve(
                {},
                {
                    **fixed,
                    **{
                        name: value
                        for name, value in wanted.items()
                        if name not in oracle.extra_sizes
                    },
                },
            )
        except CallError as error:
            raise ValidationError(
                f"the sizes {dict(wanted)} do not fit the program: {error}"
            ) from None
        rng = np.random.default_rng([seed, *own.values()])
        plain = random_arguments(signature, own, given, rng)
        special = with_specials(plain, {*given, *signature.pure_outputs, *program.finite}, rng)
        for args, placements, data in [
            (plain, (True, False), "random data"),
            *((one, (True,), "infs and NaNs") for one in special),
        ]:
            place = (
                f"at {', '.join(f'{name}={value}' for name, value in own.items()) or 'its fixed sizes'},"
                f" seed {seed}, on {data}"
            )
            try:
                expected = oracle.run(args, own)
                for at_end in placements:
                    got = unpacked(
                        program, run(kernel, packed(program, args, own), own, at_end), own
                    )
                    _compare({**args, **got}, expected, args, oracle, own, rng)
                    runs += 1
            except ValidationError as error:
                raise ValidationError(f"{program.name} {place}: {error}") from None
    where = (
        str(target)
        if architecture is None
        else f"cuda:{architecture} ({'the card' if on_card else 'emulated'})"
    )
    return Report(where, [dict(one) for one in chosen], runs)


def _run_on_card(
    kernel: Kernel, args: Mapping[str, Array], sizes: Mapping[str, int], at_end: bool
) -> Arrays:
    """A card has no guard pages."""
    arrays = {name: array.copy() for name, array in args.items()}
    try:
        kernel(*arrays.values(), **sizes)
    except CallError as error:
        raise ValidationError(str(error)) from None
    return arrays


def _compare(
    got: Arrays,
    expected: Arrays,
    args: Arrays,
    oracle: Reference,
    sizes: Mapping[str, int],
    rng: np.random.Generator,
) -> None:
    with np.errstate(all="ignore"):
        for name, want in expected.items():
            if got[name] is args[name] and want.tobytes() == args[name].tobytes():
                continue
            relative = tolerance(oracle.signature.program, sizes, name)
            if (wrong := wrong_elements(got[name], want, relative)).any() and relative:
                # Where terms cancel, rounding is large beside the result. The reference shows how
                # large, on nudged inputs.
                others = [
                    oracle.run(
                        {key: jittered(one, relative, rng) for key, one in args.items()}, sizes
                    )
                    for _ in range(SECOND_OPINIONS)
                ]
                spread = np.max(
                    [
                        np.nan_to_num(
                            np.abs(one[name].astype(float) - want.astype(float)), posinf=0
                        )
                        for one in others
                    ],
                    axis=0,
                )
                wrong = wrong_elements(got[name], want, relative, 2 * spread)
                for one in others:
                    wrong = wrong & wrong_elements(got[name], one[name], relative)
            if wrong.any():
                at = tuple(int(index) for index in np.argwhere(wrong)[0])
                allowed = (
                    f"the relative tolerance is {relative:.1e}"
                    if relative
                    else "they must match exactly"
                )
                raise ValidationError(
                    f"{name}[{', '.join(map(str, at)) or '()'}] is {got[name][at]!s}, but the"
                    f" reference gives {want[at]!s} ({wrong.sum()} of {wrong.size} elements are"
                    f" wrong; {allowed})"
                )
