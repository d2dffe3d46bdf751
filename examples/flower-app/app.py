"""Flower wants the apps to be named in a module of the bundle."""

from veilrec.simulations.hosting.flower_app import client, server

__all__ = ["client", "server"]
