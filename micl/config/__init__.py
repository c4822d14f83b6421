"""Hydra composition, validated instantiation and format migrations."""
