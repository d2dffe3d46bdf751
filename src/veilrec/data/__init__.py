"""Readers, the catalogue, splits and synthetic data."""
