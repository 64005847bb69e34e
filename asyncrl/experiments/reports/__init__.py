"""Learning curves and score tables."""
