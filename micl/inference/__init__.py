"""Trained models: their directory, and prediction with them."""
