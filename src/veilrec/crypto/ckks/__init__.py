"""Exact sums of integer vectors under CKKS encryption, at 128-bit security: docs/reference/proofs.md."""

from veilrec.crypto.ckks.encoding import LARGEST_NOISE, largest_limit
from veilrec.crypto.ckks.scheme import Ckks

__all__ = ["LARGEST_NOISE", "Ckks", "largest_limit"]
