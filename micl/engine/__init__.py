"""The training loop that every stage shares, on Lightning."""
