"""One file for each built-in algorithm, holding its spec. Nothing here imports torch."""
