"""Vector code differs with the compiler and the vectors' width."""

import shutil

import pytest

MACHINES = [
    ("gcc", "c"),
    ("gcc", "c:x86-64-v3"),
    ("gcc", "c:x86-64-v2"),
    ("clang", "c"),
    ("clang", "c:x86-64-v3"),
]


@pytest.fixture(params=MACHINES, ids="-".join)
def machine(request, monkeypatch):
    """The name of a target, with $CC set for it."""
    compiler, target = request.param
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    monkeypatch.setenv("CC", compiler)
    return target


@pytest.fixture(params=["gcc", "clang"])
def compiler(request, monkeypatch):
    if not shutil.which(request.param):
        pytest.skip(f"there is no {request.param}")
    monkeypatch.setenv("CC", request.param)
