"""What an unknown name suggests."""

import pytest

from tir.errors import unknown

MANY = "abs all alloc any exp exp2 floor grid sum threadIdx.x threadIdx.y".split()


@pytest.mark.parametrize(
    ("name", "known", "advice"),
    [
        ("expp", MANY, "; did you mean exp or exp2?"),
        ("threadidx.x", MANY, "; did you mean threadIdx.x?"),
        ("frobnicate", MANY, ""),
        ("register", ["global", "local", "shared"], "; try global, local or shared"),
        (3, [], ""),
    ],
)
def test_only_near_names_are_suggested(name, known, advice):
    assert unknown("word", name, known) == f"there is no word named {name!r}{advice}"
