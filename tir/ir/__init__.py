"""The IR: types, expressions, statements and programs, with their traversal and their text."""

from tir.ir import layouts, printer  # noqa: F401  (they define the functions in `deferred`)
