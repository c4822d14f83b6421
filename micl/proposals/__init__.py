"""Class-agnostic object proposals. `micl.data.proposals` computes and caches those of an image."""
