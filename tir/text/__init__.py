"""The language: its words, its parser, and the builder that writes it from code."""
