"""The names that are taken, and new ones that differ from them by a suffix."""

from collections.abc import Collection, Iterable, Iterator

from tir.text.journal import Journal


class Names:
    """A set that finds a free name in constant time on average, however many share its stem."""

    def __init__(self, taken: Iterable[str] = (), journal: Journal | None = None) -> None:
        self._journal = Journal() if journal is None else journal
        self._taken = dict.fromkeys(taken)
        # For each stem, a suffix below which all are taken.
        self._first_untried: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def __iter__(self) -> Iterator[str]:
        return iter(self._taken)

    def __len__(self) -> int:
        return len(self._taken)

    def add(self, name: str) -> None:
        if name not in self._taken:
            self._journal.set(self._taken, name, None)

    def fresh(self, stem: str, avoiding: Collection[str] = ()) -> str:
        """The first of `stem`, `stem_1`, `stem_2`... that is neither taken nor to be avoided."""
        suffix = self._first_free_suffix(stem)
        while (name := _spelled(stem, suffix)) in self._taken or name in avoiding:
            suffix += 1
        return name

    def claim(self, stem: str) -> str:
        """A fresh name, which is then taken."""
        name = self.fresh(stem)
        self.add(name)
        return name

    def _first_free_suffix(self, stem: str) -> int:
        suffix = start = self._first_untried.get(stem, 0)
        while _spelled(stem, suffix) in self._taken:
            suffix += 1
        if suffix != start:
            self._journal.set(self._first_untried, stem, suffix)
        return suffix


def _spelled(stem: str, suffix: int) -> str:
    return f"{stem}_{suffix}" if suffix else stem
