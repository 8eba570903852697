"""How one chain runs fast."""
