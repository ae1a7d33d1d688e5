"""Arranges the stages of a network around its products.

The rules compute an elementwise stage on each tile of a product, if it follows the product and runs
through the same indices. They read an operand in place best if its terms lie side by side.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tir.frontend.operators.extents import count_of
from tir.frontend.operators.indices import Shape, at_indices, generic
from tir.frontend.operators.stages import Stage, users_by_buffer
from tir.ir.arith import linear, row_major, stride, unravelled
from tir.ir.expr import Expr, Load, Var
from tir.ir.layouts import BufferType
from tir.ir.traversal import variables
from tir.text.names import Names

Order = tuple[int, ...]  # the old axes of a buffer, in their new order


def with_products_last(stages: Sequence[Stage]) -> list[Stage]:
    """Moves each product down to its first reader, past stages that make other operands of that.

    It must come before any stage is made to work in place.
    """
    result: list[Stage] = []
    waiting: dict[str, Stage] = {}
    for stage in stages:
        is_barrier = bool(stage.around) or not stage.is_whole or stage is stages[-1]
        changed = stage.target.buffer
        for name, product in list(waiting.items()):
            if is_barrier or name in stage.buffers or changed in product.buffers:
                result.append(waiting.pop(name))
        if _is_product(stage) and not is_barrier:
            waiting[changed] = stage
        else:
            result.append(stage)
    return result


def _is_product(stage: Stage) -> bool:
    return stage.is_product and bool(_free_in_last(stage))


def _free_in_last(stage: Stage) -> list[Load]:
    """The operands that lack the last axis of a product's result."""
    last = variables(stage.target.indices[-1:])
    return [load for load in stage.reads if last and not last & variables(load)]


def arranged(
    stages: Sequence[Stage], temporaries: Mapping[str, Shape]
) -> tuple[list[Stage], dict[str, Shape]]:
    """The stages with other loops, and the temporaries' shapes with their axes in another order."""
    result, shapes, users = list(stages), dict(temporaries), users_by_buffer(stages)
    writers = defaultdict(list)
    for stage in stages:
        writers[stage.target.buffer].append(stage)
    for at, name in enumerate(stage.target.buffer for stage in stages):
        stage = result[at]
        is_free = name in shapes and len(writers[name]) == 1 and stage.is_whole
        readers = [result[user] for user in sorted(users[name]) if user != at]
        order = _wanted_order(stage, readers, shapes) if is_free else None
        if order is not None and list(order) != sorted(order):
            shapes[name] = tuple(shapes[name][axis] for axis in order)
            for user in users[name]:
                result[user] = _with_order(result[user], name, order)
            result[at] = _in_order_of(result[at], result[at].target)
        if stage.is_whole and not stage.reducer:
            result[at] = _along_source(result[at], shapes)
    return result, shapes


def with_staged_results(
    stages: Sequence[Stage], shapes: Mapping[str, Shape], names: Names
) -> tuple[list[Stage], dict[str, BufferType]]:
    """Pooling runs along its operand's last axis. If its output does not, it gets a temporary."""
    result, added = [], {}
    for stage in stages:
        is_pooling = stage.reducer and not _is_product(stage) and stage.target.buffer not in shapes
        is_plain = list(stage.target.indices) == generic(stage.shape)
        order = _wanted_order(stage, [], shapes) if is_pooling and is_plain else None
        if order is None or list(order) == sorted(order):
            result.append(stage)
            continue
        name = names.claim(f"{stage.target.buffer}_staged")
        element = replace(stage.target, buffer=name)
        copy = Stage(stage.target, stage.shape, element, around=stage.around)
        staged = _with_order(replace(stage, target=element), name, order)
        added[name] = element.dtype[tuple(stage.shape[axis] for axis in order)]
        result += [_in_order_of(staged, staged.target), _with_order(copy, name, order)]
    return result, added


def _wanted_order(
    stage: Stage, readers: Sequence[Stage], shapes: Mapping[str, Shape]
) -> Order | None:
    """A product with weights wants its terms last. Any other stage follows its largest source."""
    name = stage.target.buffer
    for reader in filter(_is_product, readers):
        has_weights = any(load.buffer not in shapes for load in reader.reads)
        loads = [load for load in _free_in_last(reader) if load.buffer == name]
        if has_weights and loads:
            in_all = set.intersection(*(set(variables(load)) for load in reader.reads))
            is_term = [_is_term(position, in_all) for position in loads[0].indices]
            return tuple(sorted(range(len(is_term)), key=is_term.__getitem__))
    if _is_product(stage):
        return None
    sources = [load for load in stage.reads if variables(stage.target) <= variables(load)]
    along = _last_variables(sources[0]) if sources else set()
    if not along <= variables(stage.target):
        return None
    is_last = [bool(along & variables(position)) for position in stage.target.indices]
    return tuple(sorted(range(len(is_last)), key=is_last.__getitem__))


def _is_term(position: Expr, in_all_operands: set[str]) -> bool:
    """A group's terms count, as in `g * 8 + k`, but not a window's, as in `x + k`."""
    names = variables(position)
    return names <= in_all_operands and any(name.startswith("k.") for name in names)


def _last_variables(load: Load) -> set[str]:
    """Those that step from one element to its neighbour."""
    last = next((position for position in reversed(load.indices) if variables(position)), 0)
    return {name for name in variables(last) if stride(last, name) == 1}


def _with_order(stage: Stage, name: str, order: Order) -> Stage:
    def rule(load: Load) -> Load | None:
        if load.buffer != name:
            return None
        return replace(load, indices=tuple(load.indices[axis] for axis in order))

    return stage.with_loads(rule)


def _in_order_of(stage: Stage, load: Load) -> Stage:
    """The stage with its loops in the order of a load's indices, if each is one of those."""
    at = generic(stage.shape)
    used = [at.index(position) for position in load.indices if position in at and position != 0]
    order = [axis for axis, position in enumerate(at) if position == 0] + used
    if sorted(order) != list(range(len(at))):
        return stage
    shape = tuple(stage.shape[axis] for axis in order)
    new = generic(shape)
    return _over(stage, shape, [new[order.index(axis)] for axis in range(len(at))])


def _along_source(stage: Stage, shapes: Mapping[str, Shape]) -> Stage:
    """An elementwise stage that reads all of a temporary takes that one's indices for its loops."""
    if not all(isinstance(extent, int) for extent in stage.shape):
        return stage
    for load in stage.reads:
        shape = shapes.get(load.buffer)
        if shape is None or count_of(shape) != count_of(stage.shape):
            continue
        along = _last_variables(load)
        moving = [one for one in (stage.target, *stage.reads) if along & variables(one)]
        old_indices = _inverse(load, shape, stage.shape)
        if old_indices and all(_last_variables(one) == along for one in moving):
            if list(load.indices) != generic(shape):
                return _over(stage, shape, old_indices)
    return stage


def _inverse(load: Load, shape: Shape, loops: Shape) -> list[Expr] | None:
    """The loops' indices for each element of a buffer, if its axes merge them in some order."""
    own = generic(loops)
    found: dict[int, Expr] = {}
    for position, new, extent in zip(load.indices, generic(shape), shape, strict=True):
        terms = linear(position).terms
        if not all(isinstance(atom, Var) and atom in own for atom in terms):
            return None
        axes = [own.index(atom) for atom in sorted(terms, key=lambda atom: -terms[atom])]
        extents = [loops[axis] for axis in axes]
        is_merged = linear(row_major([own[axis] for axis in axes], extents)) == linear(position)
        if not is_merged or count_of(extents) != extent or found.keys() & set(axes):
            return None
        found.update(zip(axes, unravelled(new, extents), strict=False))
    return [found.get(axis, 0) for axis in range(len(loops))]


def _over(stage: Stage, shape: Shape, old_indices: Sequence[Expr]) -> Stage:
    target, value, guard = at_indices((stage.target, stage.value, stage.guard), old_indices)
    return replace(stage, shape=shape, target=target, value=value, guard=guard).tidied()
