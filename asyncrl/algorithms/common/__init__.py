"""The settings and defaults that several algorithms share."""
