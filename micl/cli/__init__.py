"""The `micl` command line."""
