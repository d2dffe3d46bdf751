"""Sharing, proofs, encryption and noise over integer vectors."""
