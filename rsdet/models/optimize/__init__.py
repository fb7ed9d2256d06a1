"""Faster forms of a trained model."""
