"""The Python blocks of each page run, from top to bottom, and print what its `output` blocks show.

Its links resolve.
"""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def code_of(page):
    """The page with all but its Python blocks blanked, so that a traceback's line numbers are the
    page's.
    """
    parts = re.split(r"(?ms)^```python$(.*?)^```$", page.read_text(encoding="utf-8"))
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if code_of(page).strip()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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


@pytest.mark.parametrize(
    "page", [*MANUAL, ROOT / "tutorials/README.md"], ids=lambda page: page.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
