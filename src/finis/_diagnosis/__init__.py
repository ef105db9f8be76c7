"""`why` and `stuck`: fetch evidence, decide in `rules`, lay the answer out."""
