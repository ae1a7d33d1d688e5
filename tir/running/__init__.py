"""What a call of a program means: its arguments, and the interpreter that is the reference."""
