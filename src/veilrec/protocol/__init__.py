"""What parties agree on: rounds, reports, the federation file and keys."""
