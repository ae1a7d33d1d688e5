"""Plants in a proposal the faults that a rewrite is likely to have, for the gate to find."""

import contextlib
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np

import tir
from tir.analysis.limits import proof_budget
from tir.ir.expr import op
from tir.ir.layouts import stored_shape
from tir.ir.stmt import Axis, Block, For
from tir.ir.traversal import find, size_names
from tir.ir.tree import changed_nests, paths, swap
from tir.running.arguments import evaluate
from tir.schedule import gate


@contextlib.contextmanager
def proposals_made():
    """Collects the primitive's name, the program and the proposal, for each that is proved."""
    found, names = [], []
    apply, prove = gate.Primitive.apply, gate.prove

    def applying(self, *args, **keywords):
        names.append(self.propose.__name__)
        return apply(self, *args, **keywords)

    def proving(before, proposal):
        prove(before, proposal)
        found.append((names[-1], before, proposal))

    with (
        mock.patch.object(gate.Primitive, "apply", applying),
        mock.patch.object(gate, "prove", proving),
    ):
        yield found


def faulty_forms(stmt):
    """Each kind of fault that a loop or a block can have, and the statement with one such."""
    if isinstance(stmt, For):
        yield "extent", replace(stmt, stop=stmt.stop + 1)
        yield "extent", replace(stmt, stop=stmt.stop - 1)
    if not isinstance(stmt, Block):
        return
    for guard in stmt.where:
        yield "guard", replace(stmt, where=tuple(test for test in stmt.where if test is not guard))
    for a, b in itertools.combinations(stmt.axes, 2):
        exchanged = {a: Axis(a.name, b.value), b: Axis(b.name, a.value)}
        yield "binding", replace(stmt, axes=tuple(exchanged.get(axis, axis) for axis in stmt.axes))
    if stmt.over:
        yield "init", replace(stmt, over=())
        yield "init", replace(stmt, over=stmt.over[1:] or tuple(stmt.bindings))
    if stmt.target.dtype.is_float:
        yield "value", replace(stmt, value=op("+", stmt.value, 1))
    if stmt.reducer:
        yield "reducer", replace(stmt, reducer="max" if stmt.reducer == "sum" else "sum")


def misordered(parent):
    """A program or a loop with an init, a copy or any other statement one place too late."""
    body = parent.body
    for at in range(len(body) - 1):
        yield replace(parent, body=(*body[:at], body[at + 1], body[at], *body[at + 2 :]))


def faults(before, after):
    """Each kind of fault, and a program with one of that kind in a nest that the step changed."""
    changed = changed_nests(before, after)
    for stmt, _ in paths(changed or after.body):
        for kind, faulty in faulty_forms(stmt):
            yield kind, swap(after, stmt, faulty)
    for program in misordered(after):
        yield "place", program
    for loop in find(changed, For):
        for faulty in misordered(loop):
            yield "place", swap(after, loop, faulty)


def is_accepted(before, proposal):
    def propose(program):
        yield proposal

    try:
        with proof_budget(tir.ScheduleError):
            gate.primitive(type(proposal))(propose).apply(before)
    except (tir.ScheduleError, tir.ProgramError):
        return False
    return True


def results_of(program, sizes):
    """The arguments after the interpreter has run it on small whole numbers."""
    rng = np.random.default_rng(0)
    arrays = []
    for param in program.params:
        extents = stored_shape(param) if hasattr(param, "shape") else ()
        shape = [evaluate(extent, sizes) for extent in extents]
        least, stop = (0, 2) if "Index" in param.name else (-3, 4)
        arrays.append(np.asarray(rng.integers(least, stop, shape), param.dtype.dtype))
    tir.interpret(program, *arrays, **sizes)
    return arrays


def assert_same_results(program, other):
    """What the gate lets through is valid, which parsing checks, and gives the same results."""
    other = tir.parse(str(other))
    names = size_names(program.params)
    for size in (5, 2) if names else (5,):
        sizes = dict.fromkeys(names, size)
        for got, want in zip(results_of(program, sizes), results_of(other, sizes), strict=True):
            np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-4, atol=1e-5)


def refused_faults(before, proposal, chosen=lambda faults: faults):
    """The kind of each planted fault that is refused. One that is accepted must do no harm."""
    refused = []
    for kind, program in chosen(list(faults(before, proposal.program))):
        if not is_accepted(before, replace(proposal, program=program)):
            refused.append(kind)
            continue
        try:
            assert_same_results(proposal.program, program)
        except Exception as error:
            error.add_note(
                f"The gate accepted a fault of kind {kind!r}:\n{program}\nfor\n{proposal.program}"
            )
            raise
    return refused
