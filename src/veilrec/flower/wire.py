"""Flower's node keys."""

from flwr.supercore.primitives import asymmetric


def new_node_key() -> tuple[bytes, bytes]:
    """(private, public), as Flower's node authentication wants them."""
    private, public = asymmetric.generate_key_pairs()
    return asymmetric.private_key_to_bytes(private), asymmetric.public_key_to_bytes(public)
