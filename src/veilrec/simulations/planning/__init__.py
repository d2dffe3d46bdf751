"""What a training would cost, from its sizes and settings alone."""
