"""What arrived, left or stayed between two dates."""
