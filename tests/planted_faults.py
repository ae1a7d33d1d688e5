"""Plants in a primitive's proposal the faults that a rewrite is likely to have, and sees what the
gate makes of them.
"""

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
    """Collects the name of the primitive, the program and the proposal, for each that the gate
    accepts.
    """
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


def faults(before, after):
    """Each kind of fault, and a program with one of that kind in a nest that the step changed."""
    for stmt, _ in paths(changed_nests(before, after) or after.body):
        if isinstance(stmt, For):
            yield "extent", swap(after, stmt, replace(stmt, stop=stmt.stop + 1))
            yield "extent", swap(after, stmt, replace(stmt, stop=stmt.stop - 1))
        if not isinstance(stmt, Block):
            continue
        for guard in stmt.where:
            yield (
                "guard",
                swap(
                    after,
                    stmt,
                    replace(stmt, where=tuple(test for test in stmt.where if test is not guard)),
                ),
            )
        for a, b in itertools.combinations(stmt.axes, 2):
            axes = tuple(
                {a: Axis(a.name, b.value), b: Axis(b.name, a.value)}.get(axis, axis)
                for axis in stmt.axes
            )
            yield "binding", swap(after, stmt, replace(stmt, axes=axes))
        if stmt.over:
            yield "init", swap(after, stmt, replace(stmt, over=()))
            yield (
                "init",
                swap(after, stmt, replace(stmt, over=stmt.over[1:] or tuple(stmt.bindings))),
            )
        if stmt.target.dtype.is_float:
            yield "value", swap(after, stmt, replace(stmt, value=op("+", stmt.value, 1)))
        if stmt.reducer:
            yield (
                "reducer",
                swap(after, stmt, replace(stmt, reducer="max" if stmt.reducer == "sum" else "sum")),
            )
    # An init, a copy or any other statement, one place too late.
    for parent in (after, *find(changed_nests(before, after), For)):
        for at in range(len(parent.body) - 1):
            body = (*parent.body[:at], parent.body[at + 1], parent.body[at], *parent.body[at + 2 :])
            yield (
                "place",
                replace(after, body=body)
                if parent is after
                else swap(after, parent, replace(parent, body=body)),
            )


def is_accepted(before, proposal):
    def propose(program):
        yield proposal

    try:
        with proof_budget(tir.ScheduleError):
            gate.primitive(type(proposal))(propose).apply(before)
    except (tir.ScheduleError, tir.ProgramError):
        return False
    return True


def assert_same_results(program, other):
    """A program that the gate lets through must be valid, which parsing checks, and must give the
    same results.
    """
    other = tir.parse(str(other))
    for value in (5, 2)[: 1 + bool(size_names(program.params))]:
        sizes, results = dict.fromkeys(size_names(program.params), value), []
        for one in (program, other):
            rng, arrays = np.random.default_rng(0), []
            for param in one.params:
                shape = (
                    [evaluate(extent, sizes) for extent in stored_shape(param)]
                    if hasattr(param, "shape")
                    else ()
                )
                arrays.append(
                    np.asarray(
                        rng.integers(*((0, 2) if "Index" in param.name else (-3, 4)), shape),
                        param.dtype.dtype,
                    )
                )
            tir.interpret(one, *arrays, **sizes)
            results.append(arrays)
        for got, want in zip(*results, strict=True):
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
