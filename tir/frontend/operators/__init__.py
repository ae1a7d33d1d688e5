"""Tensor operators as loop nests, written once for all front ends.

A front end builds a `graph` with the operators in `views`, `maps`, `reductions`, `windows`,
`updates` and `control`. `programs.program_for` turns that into loops: `plan` decides what is
stored, `copies` and `splitting` tidy the stages, and `nests` and `sums` write them.
"""
