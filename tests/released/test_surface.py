"""Every name that a release exported or documented is still there, and takes the same arguments.

A line of surface.txt is `owner:name`, or `owner:name(parameters)` for what can be called. The
owner is a module, or one of the objects in samples.py.
"""

import functools
import importlib
import inspect
import itertools
from inspect import Parameter
from pathlib import Path

import pytest
from released import samples

from tir.targets.registry import intrinsic_named

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@functools.cache
def released_members():
    """For each owner, its members as they are written in surface.txt."""
    members = {}
    for file in sorted(Path(__file__).parent.glob("*/surface.txt")):
        for line in file.read_text(encoding="utf-8").splitlines():
            owner, _, member = line.partition(":")
            members.setdefault(owner, []).append(member)
    return members


def owner_named(name):
    if name in samples.INSTANCES:
        return samples.INSTANCES[name]()
    if name in samples.RESULTS:
        make, _ = samples.RESULTS[name]
        return make()
    return importlib.import_module(name)


def signature_of(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def breaks(old, new):
    """The ways in which a call that fits the old signature can fail with the new one, or change."""
    by_position = [one for one in new.parameters.values() if one.kind in POSITIONAL]
    kinds = {one.kind for one in new.parameters.values()}
    successors = set()
    for position, parameter in enumerate(old.parameters.values()):
        if parameter.kind in VARIADIC:
            if parameter.kind not in kinds:
                yield f"{parameter} is gone"
            elif parameter.kind is Parameter.VAR_POSITIONAL and len(by_position) != position:
                yield f"{parameter} starts at another position"
            continue
        at_position = by_position[position] if position < len(by_position) else None
        successor = new.parameters.get(parameter.name) if parameter.kind in NAMED else at_position
        if successor is None:
            yield f"{parameter.name} is gone"
            continue
        successors.add(successor.name)
        if parameter.kind in NAMED and successor.kind not in NAMED:
            yield f"{parameter.name} can no longer be named"
        if parameter.kind in POSITIONAL and successor is not at_position:
            yield f"{parameter.name} has moved"
        if parameter.default is Parameter.empty:
            continue
        if successor.default is Parameter.empty:
            yield f"{parameter.name} has lost its default"
        elif parameter.default is not ... and successor.default != parameter.default:
            yield f"{parameter.name} has another default"
    for parameter in new.parameters.values():
        is_required = parameter.default is Parameter.empty and parameter.kind not in VARIADIC
        if is_required and parameter.name not in successors:
            yield f"{parameter.name} is now required"


@pytest.mark.parametrize("owner_name", released_members())
def test_each_name_is_there_and_takes_the_same_arguments(owner_name):
    owner = owner_named(owner_name)
    faults = []
    for member in released_members()[owner_name]:
        name, is_callable, parameters = member.removesuffix(")").partition("(")
        if not hasattr(owner, name):
            faults.append(f"{name} is gone")
        elif is_callable:
            today = inspect.signature(getattr(owner, name))
            faults += [f"{name}: {fault}" for fault in breaks(signature_of(parameters), today)]
    assert not faults


@pytest.mark.parametrize(
    ("old", "new", "faults"),
    [
        ("a, /, b, *, c=1", "x, b, d=0, c=1, **more", []),
        ("a, b", "a", ["b is gone"]),
        ("a, b", "b, a", ["a has moved", "b has moved"]),
        ("a, b", "a, *, b", ["b has moved"]),
        ("a", "a, /", ["a can no longer be named"]),
        ("a", "a, b", ["b is now required"]),
        ("a=1, b=1", "a, b=2", ["a has lost its default", "b has another default"]),
        ("*args, **sizes", "a=1, *args", ["*args starts at another position", "**sizes is gone"]),
    ],
)
def test_what_counts_as_a_break(old, new, faults):
    assert list(breaks(signature_of(old), signature_of(new))) == faults


def test_the_names_of_intrinsics_that_traces_hold():
    orders = [f"{left}{right}{result}" for left in "nt" for right in "nt" for result in ("", "t")]
    names = [f"cp_async_{dtype}" for dtype in ("f16", "bf16", "f32", "f64", "i8", "u32")]
    for half in ("f16", "bf16"):
        names += [f"mma_{half}_{order}" for order in orders]
        names += [f"ldmatrix_{half}_{form}" for form in ("a", "b", "a_trans", "b_trans")]
        names += [f"tma_{half}_{rows}" for rows in (8, 64, 256)]
        for columns, order in itertools.product((64, 128, 256), [*orders, "rn", "rt"]):
            names.append(f"wgmma_{half}_{columns}_{order}")
    assert [intrinsic_named(name).name for name in names] == names
