"""Sweeps of settings over seeds, with their tables and figures (docs/studies.md)."""
