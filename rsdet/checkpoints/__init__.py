"""Model files: ours, and the authors'."""
