"""From labelled scenes to batches of crops."""
