"""The object that users get for a diagram, and its forms as text and as an image."""

from __future__ import annotations

import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from tir.errors import Error
from tir.ir.listing import wants_colour
from tir.show.diagrams import Diagram
from tir.show.tables import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Picture(Diagram):
    """A notebook draws it, and `str` gives it as text."""

    def __repr__(self) -> str:
        return as_text(self, colour=False)

    def print(self, file: TextIO | None = None) -> None:
        """In colour on a terminal, and plain elsewhere."""
        file = file or sys.stdout
        print(as_text(self, colour=wants_colour(file)), file=file)

    def figure(self) -> Figure:
        """A new matplotlib figure."""
        try:
            from tir.show.figures import draw
        except ModuleNotFoundError as error:
            raise Error(
                f"pictures need matplotlib ({error}): pip install '.[plot]', or use .print()"
            ) from None
        return draw(self)

    def save(self, file: str | os.PathLike[str] | io.BytesIO) -> None:
        """In the format that the name ends with, or else as PNG."""
        figure = self.figure()
        figure.savefig(file, bbox_inches="tight", pad_inches=0.15, facecolor="white", dpi=100)

    def _repr_png_(self) -> bytes:
        data = io.BytesIO()
        self.save(data)
        return data.getvalue()
