"""Private alternating least squares (Chien et al. 2021), as a published baseline."""
