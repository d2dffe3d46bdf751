"""Audits of a model with simulated devices, sock puppets and the feedback loop (docs/audit.md)."""
