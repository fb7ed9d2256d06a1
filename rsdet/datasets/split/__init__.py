"""`rsdet.split`: large scenes to tiles."""
