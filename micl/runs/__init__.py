"""A run: its inputs, directory, execution and artifacts."""
