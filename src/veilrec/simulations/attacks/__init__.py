"""Poisoning attacks, by simulated clients on a simulated federation."""
