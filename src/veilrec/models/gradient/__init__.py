"""Training by clipped gradients. Everything here needs torch."""
