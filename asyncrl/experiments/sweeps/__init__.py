"""Running a grid of settings and seeds."""
