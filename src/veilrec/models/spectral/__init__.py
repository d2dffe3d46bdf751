"""The default trainer: item factors from a few private sums of users' outer products (docs/spectral.md)."""

from veilrec.models.spectral.trainer import train

__all__ = ["train"]
