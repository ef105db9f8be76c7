"""Controllers: finalizers, children and status around an author's handlers."""
