"""One module per command, each with its `Settings` and `run`."""
