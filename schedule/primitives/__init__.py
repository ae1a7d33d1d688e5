"""The primitives, one family a file.

Each states its rewrite and proposes the result; `gate.py` proves it.
"""
