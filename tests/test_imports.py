"""Each process pays for what the package imports, and so does each of a tuning's workers."""

from plain_python import start_python

SLOW_TO_IMPORT = ("jax", "matplotlib", "ml_dtypes", "optuna", "ray", "sympy", "torch")


def test_slow_libraries_wait_until_they_are_used():
    process = start_python(f"""
    import sys, tir.codegen, tir.schedule, tir.show
    tir.schedule.auto_schedule(tir.einsum("ij->ji", tir.f32[3, 5]))
    print([name for name in {SLOW_TO_IMPORT} if name in sys.modules])
    """)
    assert process.communicate()[0] == "[]\n"
