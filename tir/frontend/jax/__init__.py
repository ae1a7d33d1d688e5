"""From a JAX function to a program. Start at `tracing`."""
