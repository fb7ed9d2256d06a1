"""Box mathematics on tensors. `boxes` states the one convention."""
