import re

from plain_python import start_python

DOCTOR = (
    "import runpy, sys\nsys.argv[1:] = ['doctor']\nrunpy.run_module('tir', run_name='__main__')"
)


def doctor(before="", **environment):
    process = start_python(before + DOCTOR, **environment)
    text = process.communicate(timeout=300)[0]
    assert "Traceback" not in text
    return process.returncode, text


def test_a_machine_that_works(tmp_path):
    status, text = doctor(TIR_CACHE_DIR=str(tmp_path / "new"), OMP_NUM_THREADS="3")
    assert status == 0 and not any(tmp_path.iterdir())
    for line in (
        r"C compiler +(GCC|Clang) \d+\.\d",
        "Vectors +(128|256|512) bits",
        "OpenMP +3 threads",
        r"\[test\] +pytest \d",
    ):
        assert re.search(f"(?m)^ok +{line}", text), text
    assert f"{tmp_path / 'new'} (0 files" in text


def test_a_machine_that_has_nothing(tmp_path):
    (tmp_path / "file").touch()
    nothing = "import islpy, sys\nfrom importlib.metadata import Distribution\n"
    nothing += "sys.modules['cuda'], Distribution.discover = None, lambda **_: iter(())\n"
    status, text = doctor(
        nothing,
        CC=str(tmp_path / "cc"),
        CXX=str(tmp_path / "c++"),
        TIR_CACHE_DIR=str(tmp_path / "file" / "cache"),
    )
    assert status == 1 and not re.search("(?m)^ok", text), text
    for advice in (
        "cc` cannot be run",
        "apt install gcc",
        "apt install g++",
        "Set $TIR_CACHE_DIR",
        "'.[cuda]'",
        "'.[tune]'",
        "emulate=True",
    ):
        assert advice in text
