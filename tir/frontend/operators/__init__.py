"""Tensor operations as loop nests, written once for all front ends."""
