"""Searches a schedule's choices for the fastest kernel. docs/tuning.md describes it."""
