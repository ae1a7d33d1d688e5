"""Pure functions from a program to a program, one family a file. Each states its rewrite and calls a shared proof."""
