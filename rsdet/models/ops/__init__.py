"""Operators that PyTorch lacks, or runs slowly on a CPU."""
