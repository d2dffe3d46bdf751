"""A real device: its stored history, its own limits, and its connection to the server."""
