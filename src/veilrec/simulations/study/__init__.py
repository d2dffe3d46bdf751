"""Sweeps of settings over seeds, with their tables and figures (docs/reference/studies.md)."""
