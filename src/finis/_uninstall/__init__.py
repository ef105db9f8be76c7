"""`finis uninstall`: a Helm release goes, and its cleanups finish before its controllers do."""
