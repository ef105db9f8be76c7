"""Take a stopped controller's finalizers off, running the cleanups that are due."""
