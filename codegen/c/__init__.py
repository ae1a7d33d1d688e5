"""The C back end: emitter, compiler driver and runtime."""
