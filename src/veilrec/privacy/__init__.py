"""The private sum: its contract, clipping, noise and ledger."""
