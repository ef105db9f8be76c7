"""In what order, and with what propagation, objects are deleted. Pure."""
