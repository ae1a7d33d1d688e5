"""The back end of `torch.compile`, which finds it by the name "tir". docs/torch.md describes it."""

from tir.torch.report import Report

__all__ = ["Report"]
