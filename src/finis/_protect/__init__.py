"""`finis protect` and `finis unprotect`: deletions that the API server refuses."""
