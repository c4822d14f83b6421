"""Process launch, collectives and sharded work."""
