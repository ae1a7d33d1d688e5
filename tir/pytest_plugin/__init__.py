"""The `target` fixture. pytest loads this file in every project, so it imports nothing that pytest
has not.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tir.pytest_plugin.target import Target

TARGETS = ("c", "emulated", "card")


def _target_names(text: str) -> list[str]:
    for name in (names := [name.strip() for name in text.split(",")]):
        if not re.fullmatch(r"c|card|emulated(:sm_\w+)?", name):
            raise argparse.ArgumentTypeError(
                f"there is no target {name!r}; try {', '.join(TARGETS)} or emulated:sm_90a"
            )
    return names


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a seed is a whole number from 0 on, not {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tir", "kernels of tir-scheduler")
    group.addoption(
        "--tir-target",
        action="extend",
        type=_target_names,
        metavar="NAMES",
        help=(
            "where `target` runs kernels: c, emulated, emulated:sm_90a or card, with commas"
            " (default: c,emulated,card)"
        ),
    )
    group.addoption(
        "--tir-seed",
        type=_seed,
        default=0,
        metavar="N",
        help="the seed of the kernels' random inputs",
    )
    group.addoption(
        "--tir-sanitize",
        action="store_true",
        help="validate kernels under AddressSanitizer and UBSan",
    )


@pytest.fixture
def tir_target(request: pytest.FixtureRequest) -> Target:
    """Each place to run a kernel in turn: C, emulated CUDA, and a card.

    It is a target's name, with `.validate`.
    """
    from tir.pytest_plugin.target import Target

    found = Target(
        request.param,
        request.config.getoption("tir_seed"),
        request.config.getoption("tir_sanitize"),
    )
    if reason := found.absence():
        pytest.skip(reason)
    return found


class _ShortName:
    @pytest.fixture
    def target(self, tir_target: Target) -> Target:
        """The same as `tir_target`."""
        return tir_target


def pytest_configure(config: pytest.Config) -> None:
    """A project's own `target` hides ours by pytest's rules.

    Another plugin's would win or lose by the order of loading.
    """
    plugins = config.pluginmanager.list_name_plugin()
    if not any(
        callable(getattr(plugin, "target", None))
        for name, plugin in plugins
        if not name.endswith("conftest.py")
    ):
        config.pluginmanager.register(_ShortName(), f"{__name__}.short_name")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = (
        mark.args[0] if mark.args else mark.kwargs["argnames"]
        for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "tir_target" in metafunc.fixturenames and not any("tir_target" in names for names in marks):
        metafunc.parametrize(
            "tir_target",
            list(dict.fromkeys(metafunc.config.getoption("tir_target") or TARGETS)),
            indirect=True,
        )


@pytest.hookimpl(
    hookwrapper=True, tryfirst=True
)  # the old style of wrapper, which any version of pytest loads
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """The search for the step to blame is slow, so it waits until a failure is sure to be one."""
    report = (yield).get_result()
    explain = (
        getattr(call.excinfo.value, "tir_sections", None)
        if call.excinfo and report.failed
        else None
    )
    if explain and (add := getattr(report.longrepr, "addsection", None)):
        for title, text in explain():
            add(title, text)
