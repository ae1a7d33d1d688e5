"""Equal expressions are one object, which all that compares or remembers them relies on."""

import copy
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tir.analysis.facts import Facts
from tir.ir.dtypes import f32, f64, i32
from tir.ir.expr import FALSE, TRUE, Load, Scalar, Size, Var, const
from tir.ir.stmt import For
from tir.ir.traversal import with_fields

MAKERS = [
    lambda: Var("i"),
    lambda: Size("i"),
    lambda: Scalar("i", f32),
    lambda: Scalar("i", i32),
    lambda: const(0.0, f32),
    lambda: const(-0.0, f32),
    lambda: const(0.0, f64),
    lambda: const(float("nan"), f32),
    lambda: Load("A", (Var("i") + 1,), f32),
    lambda: Load("A", (Var("i") + 1,), i32),
    lambda: Load("A", (Size("i") + 1,), f32),
    lambda: Scalar("i", f32) * 0.0,
    lambda: Scalar("i", f32) * -0.0,
]


@pytest.mark.parametrize("make", MAKERS)
def test_an_expression_equals_only_itself_however_it_is_made(make):
    expr = make()
    for same in (replace(expr), copy.deepcopy(expr), pickle.loads(pickle.dumps(expr))):
        assert same is expr
    assert [other for other in MAKERS if other() == expr] == [make]


def test_an_expression_that_nothing_holds_is_freed_with_its_parts():
    load = Load("Unheld", (Var("unheld"),), f32)
    references = weakref.ref(load), weakref.ref(load.indices[0])
    del load
    assert [reference() for reference in references] == [None, None]


def test_threads_that_make_one_expression_get_one_object():
    def make(_):
        return [Load("Raced", (at,), f32) for at in range(20_000)]

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(make, range(4))
    finally:
        sys.setswitchinterval(before)
    assert others == [first] * 3


def test_a_statement_stays_the_same_object_unless_a_field_changes():
    inner = For("j", 0, 1000, ())
    loop = For("i", 0, Size("N") + 1, (inner,))
    assert with_fields(loop, stop=Size("N") + 1, body=(inner,), kind="serial") is loop
    twin = For("j", 0, 1000, ())  # it is equal, but has another id
    assert with_fields(loop, body=(twin,)).body[0] is twin
    assert with_fields(loop, body=()).body == ()


def test_facts_that_extend_one_another_keep_their_own_answers():
    i, n = Var("i"), Size("N")
    loop = Facts().over("i", 0, n)
    early, late = loop.given([i + 3 < n]), loop.given([i + 3 >= n])
    test = i + 3 < n
    assert [facts.decide(test) for facts in (early, loop, late)] == [TRUE, test, FALSE]
    assert early.naming("k", i + 3).proves(Var("k") < n)
    assert not loop.naming("k", i + 3).proves(Var("k") < n)
