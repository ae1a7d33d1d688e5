"""Kernels as operators of PyTorch and functions of JAX."""
