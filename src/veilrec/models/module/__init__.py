"""A user's own torch module, trained by user-level DP-SGD (docs/reference/own-models.md)."""
