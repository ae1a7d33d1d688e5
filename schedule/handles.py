"""What a user holds in place of a loop or a block, since every step makes a new program."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class LoopHandle:
    """Refers to a loop for as long as steps leave it in being."""

    name: str = field(compare=False)
    id: int

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class BlockHandle:
    """Refers to a block. Its name does as well."""

    name: str

    def __repr__(self) -> str:
        return f"block {self.name}"


def loops_among(result: object) -> tuple[LoopHandle, ...]:
    """The loops that a step returned: one, or a sequence of nothing else.

    A trace gives each a variable. It finds blocks, and any other loops, again by their names.
    """
    items = result if isinstance(result, list | tuple) else [result]
    loops = tuple(item for item in items if isinstance(item, LoopHandle))
    return loops if len(loops) == len(items) else ()
