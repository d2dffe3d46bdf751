"""The empirical privacy audit: planted users, and a server that tries to tell which took part."""
