"""What depends on what, and who serves whom. Pure: `delete` and `why` both read it."""
