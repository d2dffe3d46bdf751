"""A training job and its run folder."""
