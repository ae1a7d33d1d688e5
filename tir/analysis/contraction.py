"""The roles of a contraction's dimensions, read from any block."""

from dataclasses import dataclass

from tir.expr import Load, Var
from tir.stmt import Block
from tir.tree import reads, touched, variables


@dataclass(frozen=True)
class Contraction:
    """A reduction whose term reads two sets of operands, each shared along the other's free axes.

    The right side is the one that has the last free axis of the result.
    """

    batch: tuple[str, ...]
    left: tuple[str, ...]
    right: tuple[str, ...]
    contracting: tuple[str, ...]
    left_operands: tuple[Load, ...]
    right_operands: tuple[Load, ...]

    def mirrored(self) -> "Contraction":
        return Contraction(self.batch, self.right, self.left, self.contracting, self.right_operands, self.left_operands)


def contraction_of(block: Block) -> Contraction | None:
    """The block's dimensions, free ones in the order of the result's, or None if it is no contraction."""
    loads = list(dict.fromkeys(reads(block)))
    spatial = [index.name for index in block.target.indices if isinstance(index, Var)]
    contracting = tuple(name for name in block.bindings if name not in variables(block.target) and name in variables(loads))
    if not block.reducer or not contracting or block.target.buffer in touched(loads) or touched([load.indices for load in loads]):
        return None
    if len(set(spatial)) != len(spatial) or set(spatial) != variables(block.target):
        return None
    operands = [load for load in loads if variables(load) & set(contracting)]
    users = {name: [load for load in operands if name in variables(load)] for name in spatial}
    free = [name for name in spatial if 0 < len(users[name]) < len(operands)]
    if not free:
        return None
    right = users[free[-1]]
    left = [load for load in operands if load not in right]
    left_free, right_free = (tuple(name for name in free if all(load in side for load in users[name])) for side in (left, right))
    batch = tuple(name for name in spatial if name not in (*left_free, *right_free))
    return Contraction(batch, left_free, right_free, contracting, tuple(left), tuple(right))
