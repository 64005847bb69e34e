"""A run's metrics, log and display."""
