"""Where simulated clients run: in batches on nodes, in worker processes or on a Ray cluster."""
