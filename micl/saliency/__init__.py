"""Saliency maps, and their conversion to seeds, masks and boxes."""
