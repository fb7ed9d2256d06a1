"""Where and in what order tiles run."""
