"""Compares the back end of `torch.compile` with eager mode."""

import copy

import torch
from torch.testing import assert_close

from tir.torch import Report

CLOSE = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def compiled(fn, dynamic=None, **options):
    """The compiled function, and its report. Nothing may be left to PyTorch unless they say so."""
    torch.compiler.reset()
    options = {"fallback": False, "report": Report(), **options}
    fast = torch.compile(fn, backend="tir", fullgraph=True, dynamic=dynamic, options=options)
    return fast, options["report"]


def same(fn, *calls, close=CLOSE, **options):
    """Results, and the arguments afterwards, must be those of eager mode."""
    fast, report = compiled(fn, **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_close(fast(*ours), fn(*theirs), **close)
        assert_close(ours, theirs, **close)
    return report


def same_gradients(fn, *args, **options):
    def results(run):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
        outputs = run(*leaves)
        weights = [torch.linspace(1, 2, y.numel()).view(y.shape) for y in outputs]
        inputs = [leaf for leaf in leaves if leaf.requires_grad]
        return outputs, torch.autograd.grad(outputs, inputs, weights)

    fast, report = compiled(fn, **options)
    assert_close(results(fast), results(fn), **CLOSE)
    return report
