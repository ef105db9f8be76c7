"""`finis orphans`: what went without its cleanup, until a person decides."""
