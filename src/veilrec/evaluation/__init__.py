"""Per-user metrics and summaries of their sums."""
