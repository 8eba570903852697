"""Real devices, reached through torch."""
