"""Compiles a program and compares its kernel with a reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tir.codegen.build import build, require_program
from tir.codegen.harness.compare import jittered, tolerance, wrong_elements
from tir.codegen.harness.inputs import (
    Arrays,
    given_shapes,
    packed,
    random_arguments,
    unpacked,
    with_specials,
)
from tir.codegen.harness.reference import Reference
from tir.codegen.harness.sandbox import run_guarded
from tir.codegen.harness.sizes import hurtful_sizes
from tir.codegen.kernel import Kernel
from tir.codegen.targets import as_target, runs_here
from tir.errors import CallError, ValidationError, unknown
from tir.ir.program import Program
from tir.running.arguments import Signature
from tir.running.arrays import Array
from tir.targets.target import Target

SECOND_OPINIONS = 4  # runs of the reference on nudged inputs, before a result counts as wrong


@dataclass(frozen=True)
class Report:
    """What a validation that passed has tried."""

    target: str
    sizes: list[dict[str, int]]
    runs: int

    def __repr__(self) -> str:
        sizes = "1 size" if len(self.sizes) == 1 else f"{len(self.sizes)} sizes"
        return f"passed on {self.target}: {self.runs} runs at {sizes}"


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
    require_program(program)
    target, given = as_target(target, program), dict(inputs or {})
    on_card = target.is_gpu and not emulate and runs_here(target)
    kernel, signature = build(program, target, emulate=not on_card), Signature(program)
    run = _run_on_card if on_card else functools.partial(run_guarded, sanitize=sanitize)
    names = [param.name for param in program.params]
    for name in given.keys() - set(names):
        raise ValidationError(unknown("argument", name, names))
    fixed = signature.partial_sizes(given_shapes(signature, given))
    chosen = _sizes_to_try(program, sizes, fixed)
    oracle, runs = Reference(reference, signature), 0
    for wanted in chosen:
        solved = _solved(signature, fixed, wanted, ignored=oracle.extra_sizes)
        rng = np.random.default_rng([seed, *solved.values()])
        plain = random_arguments(signature, solved, given, rng)
        kept = {*given, *signature.pure_outputs, *program.finite}
        for args in (plain, *with_specials(plain, kept, rng)):
            try:
                expected = oracle.run(args, solved)
                # Guard pages go after the buffers and, for the plain data, then before them.
                for at_end in (True, False) if args is plain else (True,):
                    stored = run(kernel, packed(program, args, solved), solved, at_end)
                    got = unpacked(program, stored, solved)
                    _compare({**args, **got}, expected, args, oracle, solved, rng)
                    runs += 1
            except ValidationError as error:
                at = ", ".join(f"{name}={size}" for name, size in solved.items())
                data = "random data" if args is plain else "infs and NaNs"
                place = f"at {at or 'its fixed sizes'}, seed {seed}, on {data}"
                raise ValidationError(f"{program.name} {place}: {error}") from None
    return Report(_where(target, on_card), [dict(one) for one in chosen], runs)


def _sizes_to_try(
    program: Program, sizes: Sequence[Mapping[str, int]] | None, fixed: dict[str, int]
) -> Sequence[Mapping[str, int]]:
    if isinstance(sizes, Mapping):
        return [sizes]
    chosen = list(hurtful_sizes(program, fixed) if sizes is None else sizes)
    if not chosen:
        raise ValidationError(
            "there are no sizes to try; pass some that the program's asserts allow,"
            " as in sizes=[{'N': 8}]"
        )
    return chosen


def _solved(
    signature: Signature, fixed: dict[str, int], wanted: Mapping[str, int], ignored: set[str]
) -> dict[str, int]:
    own = {name: size for name, size in wanted.items() if name not in ignored}
    try:
        return signature.solve({}, fixed | own)
    except CallError as error:
        raise ValidationError(f"the sizes {dict(wanted)} do not fit the program: {error}") from None


def _where(target: Target, on_card: bool) -> str:
    if target.is_gpu:
        return f"{target} (the card)" if on_card else f"{target} (emulated)"
    return target.name if runs_here(target) else f"{target} (with this CPU's instructions)"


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
    """Raises ValidationError at the first argument that the kernel has left wrong."""
    with np.errstate(all="ignore"):
        for name, want in expected.items():
            is_untouched = got[name] is args[name] and want.tobytes() == args[name].tobytes()
            if is_untouched:
                continue
            relative = tolerance(oracle.signature.program, sizes, name)
            wrong = wrong_elements(got[name], want, relative)
            if wrong.any() and relative:
                opinions = []
                for _ in range(SECOND_OPINIONS):
                    nudged = {key: jittered(one, relative, rng) for key, one in args.items()}
                    opinions.append(oracle.run(nudged, sizes)[name])
                wrong = _wrong_by_all(got[name], want, opinions, relative)
            if wrong.any():
                raise ValidationError(_mismatch(name, got[name], want, wrong, relative))


def _wrong_by_all(got: Array, want: Array, opinions: list[Array], relative: float) -> Array:
    """The elements that rounding cannot explain.

    Where terms cancel, rounding is large beside the result. The reference's results on nudged
    inputs show how large.
    """
    distances = [np.abs(one.astype(float) - want.astype(float)) for one in opinions]
    spread = np.max(np.nan_to_num(distances, posinf=0), axis=0)
    wrong = wrong_elements(got, want, relative, slack=2 * spread)
    for opinion in opinions:
        wrong = wrong & wrong_elements(got, opinion, relative)
    return wrong


def _mismatch(name: str, got: Array, want: Array, wrong: Array, relative: float) -> str:
    at = tuple(int(index) for index in np.argwhere(wrong)[0])
    element = f"{name}[{', '.join(map(str, at)) or '()'}]"
    allowed = f"the relative tolerance is {relative:.1e}" if relative else "they must match exactly"
    return (
        f"{element} is {got[at]!s}, but the reference gives {want[at]!s}"
        f" ({wrong.sum()} of {wrong.size} elements are wrong; {allowed})"
    )
