"""Loops: a queue, workers and synced caches around one function."""
