"""The pure rules of an uninstall."""
