"""The leader, the helper and the key holder."""
