"""Detection, localization and tag metrics."""
