"""Questions about programs, answered with isl and sympy.

No object of either leaves this package.
"""

__all__: list[str] = []
