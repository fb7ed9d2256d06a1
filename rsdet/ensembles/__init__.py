"""Calibrating detectors, and fusing their saved results."""
