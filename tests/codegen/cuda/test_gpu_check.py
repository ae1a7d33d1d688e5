"""What `make gpu-check` runs, against the mock of the driver."""

import importlib
from pathlib import Path

import pytest
from mock_driver import MILLISECONDS_A_LAUNCH, cu, mocked_driver


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    with mocked_driver(monkeypatch) as found:
        yield found


def test_with_no_card_it_says_so_and_writes_nothing(mock, tmp_path):
    mock.failures["cuInit"] = cu.CUresult.CUDA_ERROR_NO_DEVICE
    with pytest.raises(SystemExit, match="There is no GPU .*NO_DEVICE.* nothing was run"):
        importlib.import_module("gpu_check").check(tmp_path / "report.md")
    assert not list(tmp_path.iterdir())


def test_the_report_goes_on_after_a_part_fails(mock, tmp_path):
    gpu_check, report = importlib.import_module("gpu_check"), tmp_path / "new" / "report.md"
    parts = [gpu_check.Part("Bad", "", "-c 1/0"), gpu_check.Part("Good", "", "-c print(6*7)")]
    with pytest.raises(SystemExit, match=r"These did not pass: Bad\.$"):
        gpu_check.check(report, parts)
    text = report.read_text()
    assert text.startswith("# Mock: sm_90a") and "## Bad: FAILED" in text
    assert "ZeroDivisionError" in text and "## Good: passed" in text and "\n42\n" in text


def test_a_time_stands_beside_its_bound_and_a_wrong_result_fails(mock, capsys):
    cases, bounds = map(importlib.import_module, ("gpu_cases", "gpu_bounds"))
    case = cases.Case("transpose", cases.TRANSPOSE, (8192, 8192), emulated=(128, 256))
    mock.emulate(case.smaller().built("cuda").module)
    assert bounds.beside_bounds([case], seconds=0)
    _, name, measured, bound, limit, *_ = map(
        str.strip, capsys.readouterr().out.split("\n")[2].split("|")
    )
    assert (name, limit) == ("transpose 128 x 256", "memory")
    assert float(measured) == 1000 * MILLISECONDS_A_LAUNCH and 0 < float(bound) < 1
    mock.emulated = None  # a launch now writes nothing
    assert not bounds.beside_bounds([case], seconds=0) and "DIFFERS" in capsys.readouterr().out
