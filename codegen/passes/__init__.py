"""Lowering passes, one a file. `tir.codegen.lower` lists them in order."""
