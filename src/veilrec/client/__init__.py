"""What runs on a device or in a silo."""
