"""What a pass does next, and what it writes. Pure."""
