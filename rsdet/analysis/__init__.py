"""Answers from boxes: counts by zone, and change between two dates."""
