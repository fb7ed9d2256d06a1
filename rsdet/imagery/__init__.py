"""Rasters as 8-bit RGB pictures with square ground pixels. The only reader of imagery."""
