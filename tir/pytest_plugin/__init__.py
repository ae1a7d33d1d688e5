"""The `target` fixture.

pytest loads this file in every project, so it imports nothing that pytest has not.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from tir.pytest_plugin.target import TargetFixture

TARGETS = ("c", "emulated", "card")
EXAMPLES = "c, emulated, card, emulated:sm_90a or c:x86-64-v3"


def _target_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if not re.fullmatch(r"c(:[\w-]+)?|card|emulated(:sm_\w+)?", name):
            raise argparse.ArgumentTypeError(f"there is no target {name!r}; try {EXAMPLES}")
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
        help=f"where `target` runs kernels: {EXAMPLES}, with commas (default: c,emulated,card)",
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
def tir_target(request: pytest.FixtureRequest) -> TargetFixture:
    """Each place to run a kernel in turn: C, emulated CUDA, and a card.

    It is a target's name, with `.validate`.
    """
    from tir.pytest_plugin.target import TargetFixture

    option = request.config.getoption
    found = TargetFixture(request.param, option("tir_seed"), option("tir_sanitize"))
    if reason := found.absence():
        pytest.skip(reason)
    return found


class _ShortName:
    @pytest.fixture
    def target(self, tir_target: TargetFixture) -> TargetFixture:
        """The same as `tir_target`."""
        return tir_target


def pytest_configure(config: pytest.Config) -> None:
    """Offers the name `target`, unless another plugin has a fixture of that name.

    Which of the two won would depend on the order of loading. A project's own fixture, in a
    conftest.py, hides this one by pytest's rules.
    """
    for name, plugin in config.pluginmanager.list_name_plugin():
        if not name.endswith("conftest.py") and callable(getattr(plugin, "target", None)):
            return
    config.pluginmanager.register(_ShortName(), f"{__name__}.short_name")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Repeats a test for each target of the run, unless the test names its own."""
    if "tir_target" not in metafunc.fixturenames:
        return
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "tir_target" in names:
            return
    targets = metafunc.config.getoption("tir_target") or TARGETS
    metafunc.parametrize("tir_target", list(dict.fromkeys(targets)), indirect=True)


# This is the old style of wrapper, which any version of pytest loads.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """Adds the generated source and the step to blame to a failure's report.

    The search for that step is slow, so it waits until here, where the test has surely failed.
    """
    report = (yield).get_result()
    if not (call.excinfo and report.failed and hasattr(report.longrepr, "addsection")):
        return
    if sections := getattr(call.excinfo.value, "tir_sections", None):
        for title, text in sections():
            report.longrepr.addsection(title, text)
