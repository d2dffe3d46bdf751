"""The Python API. Each command is a thin wrapper around one of these calls."""
