"""Finalizer writes, deleting and waiting, and evidence for a diagnosis."""
