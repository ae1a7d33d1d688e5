"""The arithmetic of cutting an extent into tiles."""


def tile_count(extent: int, size: int) -> int:
    """The last tile may be partial."""
    return -(-extent // size)


def rounded_up(value: int, multiple: int) -> int:
    return tile_count(value, multiple) * multiple


def even_part(extent: int, most: int, multiple: int = 1, groups: int = 1) -> int:
    """The size that cuts an extent into parts that are as equal as can be.

    It is a multiple of `multiple`, and about `most` at most. Each of `groups` gets as many parts.
    """
    extent = max(extent, 1)  # an empty loop, too, needs a size to be split by
    parts = rounded_up(tile_count(extent, max(most, multiple)), groups)
    return rounded_up(tile_count(extent, parts), multiple)
