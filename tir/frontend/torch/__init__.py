"""From PyTorch's operators to a program. Start at `tracing`.

This package imports PyTorch, so nothing else imports it until it is needed.
"""
