"""A run's settings, and where they come from."""
