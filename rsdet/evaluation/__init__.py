"""Matching, average precision, reports and submissions. Scoring saved results imports no torch."""
