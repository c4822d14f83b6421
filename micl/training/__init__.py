"""The stages that learn, each a Lightning module."""
