"""What processes share: slots, weights and queues. Private: the public names are in `asyncrl`."""
