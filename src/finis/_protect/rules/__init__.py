"""The policy, what a protection has to cover, and where it is stored. No I/O."""
