"""Plain networks, with no training logic."""
