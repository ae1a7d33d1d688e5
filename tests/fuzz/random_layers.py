"""Draws programs of two layers, which are equal but for names and constant offsets."""

import ast
import copy

from random_programs import random_program

LAYERS = 2


def _parts(subscript):
    return subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]


def _insert(subscript, at, number):
    parts = _parts(subscript)
    subscript.slice = ast.Tuple([*parts[:at], ast.Constant(number), *parts[at:]])


def random_layers(rng):
    """An argument may get an axis along which each layer has its own part. A temporary is each
    layer's own, or they all use it.
    """
    function = ast.parse(random_program(rng)).body[0]
    stacked = {}  # by argument: the position of its new axis
    for param in function.args.args:
        if isinstance(param.annotation, ast.Subscript) and rng.random() < 0.6:
            stacked[param.arg] = rng.randint(0, len(_parts(param.annotation)))
            _insert(param.annotation, stacked[param.arg], LAYERS)
    allocs = [stmt for stmt in function.body if isinstance(stmt, ast.Assign)]
    shared = [alloc for alloc in allocs if rng.random() < 0.3]
    layer = [stmt for stmt in function.body if stmt not in shared]
    own = {
        node.targets[0].id
        for stmt in layer
        for node in ast.walk(stmt)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }

    function.body = shared
    for number in range(LAYERS):
        for stmt in copy.deepcopy(layer):
            for node in list(ast.walk(stmt)):
                if isinstance(node, ast.Subscript) and getattr(node.value, "id", "") in stacked:
                    _insert(node, stacked[node.value.id], number)
                if isinstance(node, ast.Name) and node.id in own:
                    node.id += "ab"[number]
            function.body.append(stmt)
    return ast.unparse(function)
