"""Ready-made controllers, written on the public API alone."""
