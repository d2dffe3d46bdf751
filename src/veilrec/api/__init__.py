"""The Python API, one module a call. The commands are thin wrappers around these."""
