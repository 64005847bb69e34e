"""The learner worker and its hooks."""
