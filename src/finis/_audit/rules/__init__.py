"""One file for each kind of hazard. No I/O."""
