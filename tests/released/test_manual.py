"""The examples of each release's manual still run, and their assertions hold."""

import ast
import runpy
from pathlib import Path

import pytest
from manual import PAGES, code_of


def pages_that_have_changed():
    """test_docs.py runs the others, as pages of the present manual."""
    present = {ast.dump(ast.parse(code_of(page))) for page in PAGES}
    released = sorted(Path(__file__).parent.glob("*/manual/*.py"))
    return [page for page in released if ast.dump(ast.parse(page.read_bytes())) not in present]


@pytest.mark.parametrize(
    "page", pages_that_have_changed(), ids=lambda page: f"{page.parts[-3]}-{page.stem}"
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(page), run_name="__main__")
