"""Things to look at.

A notebook shows what these functions return; in a terminal, call its `.print()`.
"""

from tir.show.layouts import layout
from tir.show.spaces import space
from tir.show.text import code, diff

__all__ = ["code", "diff", "layout", "space"]
