"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    """The page with all but its Python blocks blanked, so that a traceback has the page's lines."""
    parts = re.split(r"(?ms)^```python$(.*?)^```$", page.read_text(encoding="utf-8"))
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))
