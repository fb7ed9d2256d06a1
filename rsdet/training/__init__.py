"""From labelled scenes to a model file."""
