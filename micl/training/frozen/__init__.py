"""The roles of the `fast` and `best` recipes: small heads on the cached tokens of a frozen backbone."""
