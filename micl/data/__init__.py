"""Readers of images, tags and ground-truth boxes."""
