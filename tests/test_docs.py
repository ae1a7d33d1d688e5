"""The Python blocks of each page run, from top to bottom, and print what its `output` blocks show.

Its links resolve.
"""

import re
import runpy

import pytest
from manual import PAGES, ROOT, code_of

WITH_CODE = [page for page in PAGES if code_of(page).strip()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / f"{page.stem}.py"  # @tir.program reads its function's source from a file
    script.write_text(code_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(script), run_name="__main__")["__file__"] == str(script)
    if shown := re.findall(r"(?ms)^```output\n(.*?)^```$", page.read_text(encoding="utf-8")):
        assert capsys.readouterr().out == "".join(shown)


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", prose_of(page))
    }


@pytest.mark.parametrize("page", [*PAGES, ROOT / "tutorials/README.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
