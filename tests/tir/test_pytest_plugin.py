"""The plugin as another project meets it."""

import sys
import tomllib
from pathlib import Path

import pytest

import tir
from tir.codegen.cuda import driver
from tir.pytest_plugin import target as target_module
from tir.schedule import auto_schedule
from tir.text.language import WORDS

HEAD = """
import pytest, tir
from tir.schedule import Schedule, auto_schedule

TEXT = "def twice(A: f32[N], B: f32[N]):\\n for i in range(N):\\n  B[i] = 2 * A[i]"
twice = tir.parse(TEXT)
"""
WRONG = """
code = "for (int at = 0; at < 4; ++at) ($B)[at] = 3 * ($A)[at];"
thrice = tir.define_intrinsic("thrice", twice.specialize(N=4), code)

def wrong():
    sch = Schedule(twice.specialize(N=16))
    outer, inner = sch.split(sch.get_loops("B")[0], [None, 4])
    sch.tensorize(inner, thrice)
    sch.unroll(outer)
    return sch
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(text, *options):
        pytester.makepyfile(test_mine=HEAD + text)
        # pytester forgets the modules that a run imports, and extension modules cannot be loaded
        # twice.
        loaded = {}
        keeper = type(
            "Keeper", (), {"pytest_unconfigure": lambda self: loaded.update(sys.modules)}
        )()
        result = pytester.runpytest_inprocess(
            "-p", "tir.pytest_plugin", "-v", "-rs", *options, plugins=[keeper]
        )
        sys.modules.update(
            {
                name: one
                for name, one in loaded.items()
                if name not in ("test_mine", "conftest", "rival")
            }
        )
        return result

    return run


def test_three_lines(run, monkeypatch):
    monkeypatch.setattr(driver, "_probe", lambda device: "the driver is missing")
    result = run(
        "def test_it(target):\n sch = auto_schedule(twice.specialize(N=40), target)\n"
        " target.validate(sch, twice)"
    )
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "*test_it?c? PASSED*",
            "*test_it?emulated? PASSED*",
            "*there is no GPU: the driver is missing",
        ]
    )


def test_options_reach_validate(run, monkeypatch):
    calls = []
    monkeypatch.setattr(driver, "_probe", lambda device: "none")
    monkeypatch.setattr(
        target_module,
        "validate",
        lambda _, __, where, sizes, **options: calls.append((where, options)),
    )
    options = "--tir-target=emulated:sm_90a,c", "--tir-target=c", "--tir-seed=5", "--tir-sanitize"
    run("def test_it(target):\n target.validate(twice, twice)", *options).assert_outcomes(passed=2)
    assert calls == [
        (where, {"inputs": None, "seed": 5, "sanitize": True, "emulate": where != "c"})
        for where in ("cuda:sm_90a", "c")
    ]
    run("", "--tir-target=gpu").stderr.fnmatch_lines(
        ["*there is no target 'gpu'; try c, emulated, card*"]
    )
    run("", "--tir-seed=-1").stderr.fnmatch_lines(["*a seed is a whole number*"])


def test_the_report_on_a_failure(run):
    tests = """
def test_step(target): target.validate(wrong(), twice)
def test_own_check(target):
    def test(kernel):
        assert kernel(__import__("numpy").ones(16, "f")).sum() == 32
    target.check(wrong(), test)
def test_reference(target): target.validate(wrong(), lambda a: a)
def test_function(target): target.validate(wrong(), lambda a: 2 * a)
"""
    result = run(WRONG + tests, "--tir-target=c")
    result.assert_outcomes(failed=4)
    blame = [
        "*- generated source -*",
        "*= 3 * (*",
        "*first differs after step 3 of 4.",
        "  *sch.split(*",
        "> sch.tensorize(*",
    ]
    result.stdout.fnmatch_lines(
        [
            *("*_ test_step*", "E *but the reference gives*", *blame),
            *("*_ test_own_check*", "E *assert *48* == 32", *blame),
            *("*_ test_reference*", "*fails before any step*"),
            *("*_ test_function*", *blame),
        ]
    )
    result.stdout.no_fnmatch_line("*sch.unroll(*")


def test_other_targets_are_left_alone(run, pytester):
    tests = """
@pytest.mark.parametrize("target", ["mine"])
def test_parameter(target): assert target == "mine"
@pytest.mark.parametrize("tir_target", ["emulated:sm_90a"], indirect=True)
def test_one_of_ours(target): assert target == "cuda:sm_90a"
class TestOwn:
    @pytest.fixture
    def target(self): return 7
    def test_fixture(self, target): assert target == 7
"""
    run(tests).assert_outcomes(passed=3)
    pytester.syspathinsert()
    pytester.makepyfile(rival="import pytest\n@pytest.fixture\ndef target(): return 7")
    pytester.makeconftest(
        "def pytest_addoption(parser):\n for name in ('--target', '--seed', '--sanitize'):"
        " parser.addoption(name)"
    )
    pytester.makeini("[pytest]\naddopts = -p rival")  # so it loads first
    run(
        "def test_both(target, tir_target): assert (target, tir_target) == (7, 'c')",
        "--tir-target=c",
    ).assert_outcomes(passed=1)


def test_the_entry_point_loads_once_and_imports_nothing_heavy(pytester, monkeypatch):
    root = Path(tir.__file__).parent.parent
    points = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "entry-points"
    ]["pytest11"]
    info = pytester.mkdir("tir_scheduler-0.dist-info")
    (info / "METADATA").write_text("Name: tir-scheduler\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[pytest11]\n" + "".join(f"{name} = {module}\n" for name, module in points.items())
    )
    monkeypatch.setenv("PYTHONPATH", str(root))
    pytester.makepyfile("""
import sys
def test_light(pytestconfig):
    assert pytestconfig.getoption("tir_seed") == 0
    loaded = {name for name in sys.modules if name.split(".")[0] == "tir"}
    assert loaded == {"tir", "tir.pytest_plugin"}
""")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    pytester.makeconftest("pytest_plugins = ['tir.pytest_plugin']")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_lazy_package_has_all_its_names():
    assert {name: getattr(tir, name) for name in WORDS} == WORDS
    assert all(hasattr(tir, name) and name in dir(tir) for name in tir.__all__)


def test_a_rule_on_every_target(target):
    text = (
        "def f(A: f32[M, 9], S: f32[M]):\n for i in range(M):\n  S[i] = tir.max(A[i, k] for k in"
        " range(9))"
    )
    report = target.validate(
        auto_schedule(tir.parse(text), target), lambda a: a.max(axis=1), [{"M": 5}]
    )
    assert {"c": "c", "emulated": "(emulated)", "card": "(the card)"}[target.place] in report.target
