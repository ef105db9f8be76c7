"""One file for each family of causes. Pure: `decide` calls them with the evidence so far."""
