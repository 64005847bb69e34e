"""Additions to a built-in learner: the public class, the built-in extensions, and their place in the update."""
