"""A real control plane and faults to test against."""
