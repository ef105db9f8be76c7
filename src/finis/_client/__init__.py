"""The client that users hold."""
