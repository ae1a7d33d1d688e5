"""The parser under the name that the first release gave it."""

from tir.text.parser import parse, program

__all__ = ["parse", "program"]
