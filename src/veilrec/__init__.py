"""A federated recommender with user-level differential privacy."""
