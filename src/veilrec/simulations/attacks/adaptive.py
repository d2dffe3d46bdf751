"""The strongest attack that we know of against the default defence."""
