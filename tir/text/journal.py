"""A record of changes, so that taking some back costs no more than making them did."""

import functools
from collections.abc import Callable, MutableMapping
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Journal:
    """Changes lists and dicts, and remembers how to undo each change."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def __len__(self) -> int:
        return len(self._undos)

    def append(self, items: list[T], item: T) -> None:
        items.append(item)
        self._undos.append(items.pop)

    def set(self, table: MutableMapping[K, T], key: K, value: T) -> None:
        if key in table:
            self._undos.append(functools.partial(table.__setitem__, key, table[key]))
        else:
            self._undos.append(functools.partial(table.__delitem__, key))
        table[key] = value

    def truncate(self, length: int) -> None:
        """Undoes all but the first `length` changes."""
        while len(self._undos) > length:
            undo = self._undos.pop()
            undo()
