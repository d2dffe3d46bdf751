"""Every party in one place: the worker pool, attacks and studies."""
